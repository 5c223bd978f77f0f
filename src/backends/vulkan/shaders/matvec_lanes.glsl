// The GEMV in lanes, with integer dot products. Four threads, with four channels each, take a split.

const int BLOCK_CHANNELS = 16;
const int SPLITS = THREADS / 4;
/// Steps of four columns of floats that a thread loads at once. One row has the registers for more, and needs the speed:
/// such blocks would otherwise finish last.
const int FLOAT_STEPS = ROWS == 1 ? 4 : 1;

/// Whether a thread's next run is on its way while it multiplies one.
const bool FETCHES_AHEAD = AHEAD && RUNS > SPLITS;

/// The second is the up matrix's.
shared vec4 team_sums[2][TEAMS][ROWS][4];

/// Absent rows are multiplied too, so that rows lie at constant distances. Only past the shape do they repeat the last.
int row_offset(int index) { return RAGGED ? min(index, rows - 1) : index; }

/// `codes` and `scales_and_totals` are a run of the input.
vec4 add_quantised(vec4 sum, WeightRun weights, int format, uvec4 codes[2], vec4 scales_and_totals) {
    ivec4 dots[2] = {ivec4(0), ivec4(0)};
    UNROLL for (int i = 0; i < 32; ++i) {
        dots[i / 16][i % 4] += dot_bytes(weights.codes[i / 4][i % 4], codes[i / 16][i / 4 % 4], 0);
    }
    UNROLL for (int i = 0; i < 4; ++i) {
        const vec4 factors = vec4(weights.scales[0][i], weights.scales[1][i], weights.minima[0][i], weights.minima[1][i]);
        sum[i] = add_run(sum[i], groups(format) == 1, kinds(format) == 2, factors, vec2(dots[0][i], dots[1][i]), input_terms(format, scales_and_totals));
    }
    return sum;
}

/// Into team_sums[which]. `quads` threads share a run: 4, or 1 in a block of four channels.
void multiply(Address matrix, int format, int first_channel, int quads, int which) {
    const int channel = first_channel + (thread() & (quads - 1)) * 4;
    precise vec4 sums[ROWS];
    UNROLL for (int row = 0; row < ROWS; ++row) sums[row] = vec4(0);
    if (float_kind(format) == 0) {
        FetchedRun next;
        if (FETCHES_AHEAD) next = fetch_run(matrix, format, COLUMNS, channel, min(thread() >> 2, RUNS - 1));
        ROLLED for (int run = thread() >> 2; run < RUNS; run += SPLITS) {
            if (!FETCHES_AHEAD) next = fetch_run(matrix, format, COLUMNS, channel, run);
            const FetchedRun fetched = next;
            if (FETCHES_AHEAD && run + SPLITS < RUNS) next = fetch_run(matrix, format, COLUMNS, channel, run + SPLITS);
            const WeightRun weights = decode_run(fetched, tables, format, run);
            ConstWordQuads inputs = ConstWordQuads(advanced(input_runs, first_row * RUNS + run, 48));
            UNROLL for (int row = 0; row < ROWS; ++row) {
                const int first = 3 * RUNS * row_offset(row);
                sums[row] = add_quantised(sums[row], weights, format, uvec4[](inputs.at[first], inputs.at[first + 1]), uintBitsToFloat(inputs.at[first + 2]));
            }
        }
    } else {
        const int stride = THREADS / quads * 4;
        ROLLED for (int first = thread() / quads * 4; first < COLUMNS; first += FLOAT_STEPS * stride) {
            vec4 columns[4 * FLOAT_STEPS];
            UNROLL for (int i = 0; i < 4 * FLOAT_STEPS; ++i) {
                columns[i] = load_column(matrix, format, COLUMNS, channel, min(first + i / 4 * stride, COLUMNS - 4) + i % 4);
            }
            UNROLL for (int i = 0; i < FLOAT_STEPS * ROWS; ++i) {
                const int row = i % ROWS;
                const int column = first + i / ROWS * stride;
                const uvec2 pairs = input_values.at[((first_row + row_offset(row)) * COLUMNS + min(column, COLUMNS - 4)) >> 2];
                const vec4 values = widen_bf16(column < COLUMNS ? pairs : uvec2(0));
                UNROLL for (int k = 0; k < 4; ++k) sums[row] = fma(columns[i / ROWS * 4 + k], vec4(values[k]), sums[row]);
            }
        }
    }
    UNROLL for (int row = 0; row < ROWS; ++row) {
        UNROLL for (int step = 0; step < 5; ++step) {
            if (1 << step >= quads && 1 << step < LANES) sums[row] += subgroupShuffleXor(sums[row], 1 << step);
        }
        if (lane() < quads) team_sums[which][team()][row][lane()] = sums[row];
    }
}

Run total(int which, int row, int first_quad) {
    precise Run sum = Run(0);
    UNROLL for (int i = 0; i < TEAMS; ++i) sum += Run(team_sums[which][i][row][first_quad], team_sums[which][i][row][first_quad + 1]);
    return sum;
}
