#pragma once

#include <cstdio>
#include <string>
#include <string_view>

#include "base/json.h"
#include "bench/measure.h"

namespace quern::bench {

struct Spread {
    explicit Spread(const std::vector<double>& samples);

    double mean = 0;
    double deviation = 0;
};

/// The names or the values of the fields that are not arrays. No cell is a formula.
std::string csv_line(const Json& fields, bool names);

struct Result {
    std::string model_path;
    std::string model_type;
    EngineInfo engine;
    EngineSettings settings;
    Test test;
    Measurement measurement;
};

/// Prints results as they come, in one of llama-bench's formats: md, csv, json or jsonl.
class Report {
public:
    Report(std::string_view format, std::FILE* stream) : format_(format), stream_(stream) {}

    void add(const Result& result);
    void finish();

private:
    std::string format_;
    std::FILE* stream_;
    bool empty_ = true;
};

/// Each kernel's count, time and rate, the slowest first.
std::string trace_table(const Result& result);

}  // namespace quern::bench
