#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "backends/cuda/architecture.h"
#include "backends/cuda/blas.h"
#include "backends/cuda/nccl.h"
#include "backends/cuda/queue.h"
#include "backends/cuda/special_kernels.h"
#include "backends/gpu/gemm_recording.h"
#include "backends/gpu/shared_kernels.h"
#include "backends/gpu/stream_runtime.h"
#include "device/plugin_export.h"

namespace quern::gpu {

void start_function(const void* function, const Launch& call, Queue& queue) {
    if (call.shared_bytes > 48 * 1024)
        check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, call.shared_bytes),
              call.name);
    cudaLaunchAttribute overlap{};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{dim3(call.grid.x, call.grid.y, call.grid.z),
                                    dim3(call.threads),
                                    static_cast<size_t>(call.shared_bytes),
                                    queue.stream,
                                    &overlap,
                                    queue.overlaps ? 1U : 0U};
    void* arguments[]{const_cast<std::byte*>(call.argument_storage)};
    check(cudaLaunchKernelExC(&config, function, arguments), call.name);
}

namespace {

/// Below this many rows, converting the operands costs more than 8-bit products save.
constexpr int32_t least_eight_bit_rows = 256;
/// From this many rows, cuBLASLt's speed pays for expanding the weights. It is derived from an H100's rates with wgmma,
/// and for cards whose memory is slower and whose fastest matrix instruction is the one that our GEMM uses.
constexpr int32_t least_blas_rows = 2048;
/// The same where a Hopper cannot take wgmma, as measured on an H100.
constexpr int32_t least_blas_rows_without_wgmma = 256;
/// The rows that an expert must have on average, for blocks of 128 not to be mostly empty.
constexpr int32_t least_wgmma_expert_rows = 96;

int attribute(cudaDeviceAttr name, int device) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, device), "reading the device's properties");
    return value;
}

int capability(int device) {
    return 10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
           attribute(cudaDevAttrComputeCapabilityMinor, device);
}

int compiled_capability(int device) {
    return architecture_for(capability(device), std::array{QUERN_CUDA_ARCHITECTURES});
}

DeviceInfo describe(int device) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, device), "reading the device's properties");
    DeviceInfo info = describe_stream_device(device, properties);
    info.has_own_kernels = true;
    // Writes from another card pass through this one's last cache, so a kernel that polls sees them.
    info.pushes_to_peers = true;
    return info;
}

class CudaRuntime final : public StreamRuntime {
public:
    CudaRuntime(int device, const DeviceOptions& options)
        : StreamRuntime(device),
          traits_{attribute(cudaDevAttrMultiProcessorCount, device),
                  attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device), MatrixUnit::mma, options},
          hopper_(compiled_capability(device) == 90),
          eight_bit_(options.products == Products::fp8) {
        if (capability(device) < 80)
            fail("CUDA{} has compute capability {:.1f}, but Quern needs 8.0", device, capability(device) / 10.0);
        if (compiled_capability(device) == 0)
            fail("the plug-in has no code for CUDA{}; configure with -DQUERN_CUDA_ARCHITECTURES={}", device,
                 capability(device));
        // NVIDIA's cards can be interrupted within a kernel.
        traits_.most_work_in_launch = INFINITY;
        const bool all_best = options.lowest_level() == KernelLevel::best;
        if (eight_bit_ && capability(device) < 89)
            fail("CUDA{} has compute capability {:.1f}, but fp8 products need 8.9, as on an RTX 40", device,
                 capability(device) / 10.0);
        if (eight_bit_ && !all_best) fail("fp8 products need --kernels best");
        // Code for an earlier architecture does not wait for the kernel before it, whichever card it runs on.
        queue_.overlaps = compiled_capability(device) >= 90 && all_best;
        if (is_best(KernelFamily::gemm)) blas_.emplace(allocate(Blas::workspace_bytes, Memory::device));
    }

    DeviceInfo info() const override { return describe(device_); }
    DeviceTraits traits() const override { return traits_; }
    const KernelTable& kernels() const override { return shared_kernels(); }

    NcclId make_nccl_id() override { return Nccl::make_nccl_id(); }

    void join(const NcclId& id, int32_t rank, int32_t count) override {
        select();
        nccl_.emplace(id, rank, count);
    }

    void exchange(std::span<const PeerMessage> messages, std::span<std::byte* const> places) override {
        select();
        nccl_.value().exchange(messages, places, queue_.stream);
    }

    /// Every product of panels needs the matrix unit.
    WeightKernels weights() const override {
        const bool has_unit = traits_.unit_for(KernelFamily::gemm) != MatrixUnit::none;
        if (!is_best(KernelFamily::gemv) || !has_unit) return host_tile_kernels();
        const WeightKernels panels = panel_kernels();
        if (!hopper_) return panels;
        return {panels.embed, hopper_matvec, panels.gemm, panels.int8_weights, panels.expand, panels.repack};
    }

    std::vector<GemmForm> gemm_forms(const GemmProduct& product, bool allows_lossy) override {
        std::vector<GemmForm> forms = Runtime::gemm_forms(product, allows_lossy);
        if (!blas_) return forms;
        const bool on_device = std::ranges::none_of(product.matrices, &PackedMatrix::on_host);
        const auto with_wgmma = [&](Recording& target) { record_hopper_gemm(target, product); };
        if (product.groups.experts > 0) {
            if (takes_wgmma(on_device) && product.groups.expert_block_rows > tallest_panel_gemm_block)
                forms.push_back({least_wgmma_expert_rows * product.groups.experts, with_wgmma});
            return forms;
        }
        if (takes_wgmma(on_device)) forms.push_back({0, with_wgmma});
        const auto expanded = [&](Recording& target) {
            record_expanded_gemm(target, product, weights(), [&](const Gemm& gemm) { return blas_->multiply(gemm); });
        };
        forms.push_back(
            {hopper_ && !takes_wgmma(on_device) ? least_blas_rows_without_wgmma : least_blas_rows, expanded});
        if (eight_bit_ && allows_lossy && on_device && !product.routes)
            forms.push_back({least_eight_bit_rows, [&](Recording& target) { record_eight_bit_gemm(target, product); }});
        return forms;
    }

    /// Taller blocks multiply faster, but each expert leaves half of one empty on average.
    int32_t expert_block_rows(int32_t pairs, int32_t experts, bool on_device) const override {
        const int32_t average = pairs / experts;
        if (!takes_wgmma(on_device) || average < least_wgmma_expert_rows)
            return Runtime::expert_block_rows(pairs, experts, on_device);
        return average < 320 ? 128 : average < 768 ? 192 : 256;
    }

    Launch int8_gemm(const Int8Gemm& product) const override {
        return hopper_ && is_best(KernelFamily::gemm) ? hopper_int8_gemm(product, traits_)
                                                      : Runtime::int8_gemm(product);
    }

    int32_t prefill_queries(const KvCache& cache) const override {
        return uses_hopper(cache) ? hopper_attention_queries(cache.head_size) : prefill_attention_queries;
    }

    std::vector<Launch> attend(const AttentionArgs& attention) const override {
        if (attention.input.small_batch || !uses_hopper(attention.cache)) return Runtime::attend(attention);
        return {hopper_attend(attention)};
    }

private:
    bool is_best(KernelFamily family) const { return traits_.options[family].level == KernelLevel::best; }
    bool takes_wgmma(bool on_device) const { return hopper_ && blas_ && weights().uses_panels() && on_device; }
    bool uses_hopper(const KvCache& cache) const {
        return hopper_ && is_best(KernelFamily::attention) && hopper_attends(cache);
    }

    void record_hopper_gemm(Recording& recording, const GemmProduct& product) const {
        constexpr int32_t tallest = 256;
        const int32_t rows = product.batch.shape.rows;
        const Groups& groups = product.groups;
        const int32_t block_rows =
            groups.experts > 0 ? groups.expert_block_rows : round_up(ceil_div(rows, ceil_div(rows, tallest)), 64);
        const uint64_t padded_rows = round_up(rows, tallest) + groups.experts * tallest;
        auto* input = recording.take<uint16_t>(padded_rows * round_up(product.input.width, panel_columns));
        recording.add(interleave_rows(product, block_rows, input));
        record_platform_gemm(*this, recording, product, input, block_rows, hopper_panel_gemm);
    }

    void record_eight_bit_gemm(Recording& recording, const GemmProduct& product) {
        const uint64_t rows = product.batch.shape.rows;
        const uint64_t depth = product.input.width;
        const int32_t channels = round_up(product.channels(), tile_rows);
        auto* input_scales = recording.take<float>(rows);
        auto* weight_scales = recording.take<float>(channels);
        auto* input = recording.take<uint8_t>(rows * depth);
        auto* weights = recording.take<uint8_t>(channels * depth);
        recording.add(quantise_rows(product.batch, product.input, input, input_scales));
        int32_t first = 0;
        for (const PackedMatrix& matrix : product.matrices) {
            recording.add(expand_eight_bit(matrix, weights + first * depth, weight_scales + first));
            first += matrix.rows;
        }
        const OutputRows sums = product_sums(recording, product);
        const Gemm gemm{reinterpret_cast<uint16_t*>(input),
                        reinterpret_cast<uint16_t*>(weights),
                        reinterpret_cast<uint16_t*>(sums.values),
                        product.batch.shape.rows,
                        channels,
                        product.input.width,
                        sums.stride};
        recording.add(blas_->multiply_eight_bit(gemm));
        recording.add(finish_eight_bit(product, sums, input_scales, weight_scales));
    }

    DeviceTraits traits_;
    bool hopper_;
    bool eight_bit_;
    std::optional<Blas> blas_;
    std::optional<Nccl> nccl_;
};

std::vector<DeviceInfo> list_cuda_devices() {
    int count = 0;
    if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
        fail("no NVIDIA driver or GPU can be used: {}", cudaGetErrorString(status));
    }
    std::vector<DeviceInfo> devices;
    for (int device = 0; device < count; ++device) devices.push_back(describe(device));
    return devices;
}

std::unique_ptr<Device> open_cuda_device(int32_t index, const DeviceOptions& options) {
    return make_device(std::make_unique<CudaRuntime>(index, options));
}

}  // namespace
}  // namespace quern::gpu

QUERN_EXPORT_BACKEND(quern::Backend{quern::gpu::list_cuda_devices, quern::gpu::open_cuda_device})
