#include "lab/history.h"

#include <sqlite3.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/system.h"

namespace quern::lab {
namespace {

constexpr int busy_milliseconds = 10'000;

}  // namespace

std::string History::path() {
    return user_config_folder() + "/quern/history.sqlite";
}

History::History() : database_(nullptr, sqlite3_close) {
    std::filesystem::create_directories(std::filesystem::path(path()).parent_path());
    sqlite3* opened = nullptr;
    const int result = sqlite3_open(path().c_str(), &opened);
    database_.reset(opened);
    if (result != SQLITE_OK) fail("cannot open {}: {}", path(), sqlite3_errstr(result));
    sqlite3_busy_timeout(opened, busy_milliseconds);
    const std::string version = query("PRAGMA user_version").at(0);
    if (version == "1") return;
    if (version != "0") fail("{} has schema version {}, and this Quern reads version 1", path(), version);
    query("CREATE TABLE IF NOT EXISTS runs (id INTEGER PRIMARY KEY AUTOINCREMENT, record TEXT NOT NULL)");
    query("CREATE TABLE IF NOT EXISTS notes (kind TEXT, key TEXT, value TEXT NOT NULL, PRIMARY KEY (kind, key))");
    query("PRAGMA user_version = 1");
}

std::vector<std::string> History::query(const char* statement, const std::vector<std::string>& parameters) {
    sqlite3_stmt* prepared = nullptr;
    int result = sqlite3_prepare_v2(database_.get(), statement, -1, &prepared, nullptr);
    const std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> owned(prepared, sqlite3_finalize);
    for (int i = 0; i < std::ssize(parameters) && result == SQLITE_OK; ++i)
        result = sqlite3_bind_text(prepared, i + 1, parameters[i].c_str(), -1, nullptr);
    std::vector<std::string> rows;
    while ((result == SQLITE_OK || result == SQLITE_ROW) && (result = sqlite3_step(prepared)) == SQLITE_ROW)
        rows.emplace_back(reinterpret_cast<const char*>(sqlite3_column_text(prepared, 0)));
    if (result != SQLITE_DONE) fail("{}: {}", path(), sqlite3_errmsg(database_.get()));
    return rows;
}

int64_t History::add(const Json& run) {
    query("INSERT INTO runs (record) VALUES (?)", {dump(run)});
    return sqlite3_last_insert_rowid(database_.get());
}

Json History::runs() {
    Json all = Json::array();
    for (const std::string& record : query("SELECT json_set(record, '$.id', id) FROM runs ORDER BY id DESC"))
        all.push_back(parse_json(record, path()));
    return all;
}

Json History::run(int64_t id) {
    const auto found = query("SELECT json_set(record, '$.id', id) FROM runs WHERE id = ?", {std::to_string(id)});
    if (found.empty()) fail("there is no run {}", id);
    return parse_json(found[0], path());
}

void History::remove(int64_t id) {
    run(id);
    query("DELETE FROM runs WHERE id = ?", {std::to_string(id)});
}

Json History::note(const std::string& kind, const std::string& key) {
    const auto found = query("SELECT value FROM notes WHERE kind = ? AND key = ?", {kind, key});
    return found.empty() ? Json() : parse_json(found[0], path());
}

void History::set_note(const std::string& kind, const std::string& key, const Json& value) {
    query("INSERT OR REPLACE INTO notes VALUES (?, ?, ?)", {kind, key, dump(value)});
}

void History::remove_notes(const std::string& kind) {
    query("DELETE FROM notes WHERE kind = ?", {kind});
}

}  // namespace quern::lab
