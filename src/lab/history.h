#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"

struct sqlite3;

namespace quern::lab {

/// Benchmark runs, and what `quern tune` needs to go on, in SQLite. docs/console.md gives the schema.
class History {
public:
    static std::string path();
    History();

    /// Returns its id.
    int64_t add(const Json& run);
    /// The newest first, each with its `id`.
    Json runs();
    Json run(int64_t id);
    void remove(int64_t id);

    /// Small records by kind and key. Null if absent.
    Json note(const std::string& kind, const std::string& key);
    void set_note(const std::string& kind, const std::string& key, const Json& value);
    void remove_notes(const std::string& kind);

private:
    /// Each row's first column.
    std::vector<std::string> query(const char* statement, const std::vector<std::string>& parameters = {});

    std::unique_ptr<sqlite3, int (*)(sqlite3*)> database_;
};

}  // namespace quern::lab
