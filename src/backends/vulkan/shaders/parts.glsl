// As sum_of_parts in backends/gpu/kernels/norms.h. Part i is at row `row + i * part_rows` from `first`.
Run sum_of_parts(Address first, int row, int count, int part_rows, int stride) {
    const int together = 4;
    Run sum = Run(0);
    ROLLED for (int done = 0; done < count; done += together) {
        uvec4 parts[together];
        UNROLL for (int i = 0; i < together; ++i) {
            parts[i] = uvec4(0);
            if (done + i < count) parts[i] = ConstWordQuads(advanced(first, (done + i) * part_rows + row, 2 * stride)).at[0];
        }
        UNROLL for (int i = 0; i < together; ++i) sum += widen_bf16(parts[i]);
    }
    return sum;
}
