#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cmath>
#include <random>

#include "base/error.h"
#include "base/files.h"
#include "formats/blocks.h"
#include "formats/gguf_header.h"
#include "formats/gguf_writer.h"
#include "support/scratch.h"

namespace quern::test {
namespace {

using Bytes = std::vector<std::byte>;

ModelFile arbitrary_model(std::vector<Bytes>& contents) {
    Metadata metadata;
    metadata.set_text("text", *rc::gen::arbitrary<std::string>());
    metadata.set_texts("texts", *rc::gen::arbitrary<std::vector<std::string>>());
    metadata.set_integer("integer", *rc::gen::arbitrary<int64_t>(), ValueType::i64);
    metadata.set_integer("small", *rc::gen::inRange(0, 256), ValueType::u8);
    metadata.set_flag("flag", *rc::gen::arbitrary<bool>());
    std::vector<TensorInfo> tensors(*rc::gen::inRange(1, 5));
    for (TensorInfo& tensor : tensors) {
        const TensorTypeInfo type = *rc::gen::elementOf(tensor_types);
        tensor = {"t" + std::to_string(contents.size()),
                  type.type,
                  2,
                  {int64_t{type.block_values} * *rc::gen::inRange(1, 4), *rc::gen::inRange(1, 4), 1, 1}};
        std::mt19937 generator(*rc::gen::arbitrary<uint32_t>());
        for (std::byte& byte : contents.emplace_back(tensor.bytes())) byte = static_cast<std::byte>(generator());
    }
    return {"made", metadata, tensors, [&contents](size_t index) { return TensorData{contents[index], nullptr}; }};
}

TEST(Gguf, WhatIsWrittenIsReadBack) {
    const Scratch scratch;
    EXPECT_TRUE(rc::check([&] {
        std::vector<Bytes> contents;
        const ModelFile model = arbitrary_model(contents);
        write_gguf(model, scratch.path("a.gguf"));
        const ModelFile read = ModelFile::open(scratch.path("a.gguf"));
        RC_ASSERT((read.metadata().entries() == model.metadata().entries()));
        for (size_t i = 0; i < contents.size(); ++i) {
            const TensorData data = read.read(read.tensors()[i]);
            RC_ASSERT((read.tensors()[i] == model.tensors()[i]));
            RC_ASSERT((Bytes(data.bytes.begin(), data.bytes.end()) == contents[i]));
        }
    }));
}

TEST(Gguf, AFileCutInsideItsContentsIsRefused) {
    const Scratch scratch;
    EXPECT_TRUE(rc::check([&] {
        std::vector<Bytes> contents;
        write_gguf(arbitrary_model(contents), scratch.path("a.gguf"));
        const std::string whole = read_file(scratch.path("a.gguf"));
        const std::string cut = whole.substr(0, *rc::gen::inRange<size_t>(0, whole.size() - gguf_default_alignment));
        RC_ASSERT_THROWS_AS(parse_gguf(std::as_bytes(std::span(cut)), "cut"), Error);
    }));
}

TEST(Blocks, QuantisingErrsByAboutHalfAStep) {
    std::mt19937 generator(1);
    std::vector<float> values(8192);
    for (float& value : values) value = std::normal_distribution<float>()(generator);
    for (const TensorTypeInfo& type : tensor_types) {
        if (is_table_type(type.type)) continue;
        Bytes stored(stored_bytes(type.type, values.size()));
        std::vector<float> restored(values.size());
        quantise(type.type, values, stored);
        dequantise(type.type, stored, restored);
        double squares = 0;
        for (size_t i = 0; i < values.size(); ++i) squares += (values[i] - restored[i]) * (values[i] - restored[i]);
        // Codes of b bits cover about five standard deviations, and a rounding error is a step over the root of 12.
        const int bits = std::min(8, 8 * type.block_bytes / type.block_values - (type.name.ends_with("_1") ? 1 : 0));
        EXPECT_LT(std::sqrt(squares / static_cast<double>(values.size())), 5.5 / (1 << bits) / std::sqrt(12.0))
            << type.name;
    }
}

}  // namespace
}  // namespace quern::test
