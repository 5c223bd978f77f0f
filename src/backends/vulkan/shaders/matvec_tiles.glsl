// The GEMV on cooperative matrices of bytes. A team takes up to four splits, two at a time. It decodes each run once
// into shared memory of its own, beside that run of all rows, so it waits for no other team until its sums are whole.
// A tile's rows are the batch's, and its columns the channels.

layout(constant_id = 3) const int TILE_ROWS = 16;
layout(constant_id = 4) const int TILE_COLUMNS = 16;
layout(constant_id = 5) const int TILE_DEPTH = 16;
layout(constant_id = 30) const int SPLITS = 32;
layout(constant_id = 31) const int BLOCK_CHANNELS = 32;

#define Tile(Value) coopmat<Value, gl_ScopeSubgroup, TILE_ROWS, TILE_COLUMNS, gl_MatrixUseAccumulator>

const int ROW_TILES = ROWS / TILE_ROWS;
const int CHANNEL_TILES = BLOCK_CHANNELS / TILE_COLUMNS;
const int TILES = ROW_TILES * CHANNEL_TILES;
const int LANE_CHANNELS = BLOCK_CHANNELS / LANES;
const int TEAM_SPLITS = LANES == 8 ? 2 : 4;
/// The teams whose splits make one tree.
const int TREE_TEAMS = LANES / 4 / TEAM_SPLITS;

// A team's memory, in quads. A line of codes is a run's two halves and a spare quad. In the input, that quad lies
// between the halves and is zero, so a tile that is 32 deep can take either half alone. A tile that is 8 deep takes
// a half in two pieces, each from a quad of its own.
const int PIECES = TILE_DEPTH == 8 ? 2 : 1;
const int LINE = 2 * PIECES + 1;
const int INPUTS_AT = BLOCK_CHANNELS * LINE;
const int TEAM_QUADS = INPUTS_AT + 2 * ROWS * LINE;
/// In the end, the team's sums take the place of all that.
const int SUMS_STRIDE = BLOCK_CHANNELS / 4 + 1;

shared uvec4 pool[TEAMS * TEAM_QUADS];
/// For each team, four planes for its channels, and four for the rows of each of two runs.
shared float weight_factors[TEAMS * 4 * BLOCK_CHANNELS];
shared float input_factors[TEAMS * 2 * 4 * ROWS];
/// The second is the up matrix's.
shared vec4 totals[2][ROWS][BLOCK_CHANNELS / 4];

int team_memory() { return team() * TEAM_QUADS; }

void sync_team() { controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease); }

void store_half(int place, uvec4 codes) {
    pool[team_memory() + place] = codes;
    if (PIECES == 2) pool[team_memory() + place + 1] = codes.zwzw;
}

/// Whether add_run reads that factor: of a channel, or of a row.
bool uses_weight_factor(int format, int index) { return (index & 1) < groups(format) && index / 2 < kinds(format); }
bool uses_input_factor(int format, int index) { return index < 2 + groups(format); }

int weight_plane(int index) { return (team() * 4 + index) * BLOCK_CHANNELS; }
int input_plane(int which_run, int index) { return ((team() * 2 + which_run) * 4 + index) * ROWS; }

void store_weights(int format, WeightRun weights, int channel) {
    UNROLL for (int i = 0; i < 2; ++i) {
        store_half(channel * LINE + i * PIECES, uvec4(weights.codes[4 * i].x, weights.codes[4 * i + 1].x, weights.codes[4 * i + 2].x, weights.codes[4 * i + 3].x));
    }
    const vec4 factors = vec4(weights.scales[0].x, weights.scales[1].x, weights.minima[0].x, weights.minima[1].x);
    UNROLL for (int i = 0; i < 4; ++i) {
        if (uses_weight_factor(format, i)) weight_factors[weight_plane(i) + channel] = factors[i];
    }
}

// Two neighbouring lanes bring the two runs of a row.
const int INPUT_PASSES = (2 * ROWS + LANES - 1) / LANES;
uvec4 waiting[INPUT_PASSES][3];

int input_row(int pass) { return (pass * LANES + lane() >> 1) & (ROWS - 1); }
int input_line(int pass) { return INPUTS_AT + ((lane() & 1) * ROWS + input_row(pass)) * LINE; }

void fetch_inputs(int first_run) {
    UNROLL for (int pass = 0; pass < INPUT_PASSES; ++pass) {
        const int run = (first_row + min(input_row(pass), rows - 1)) * RUNS + min(first_run + (lane() & 1), RUNS - 1);
        UNROLL for (int i = 0; i < 3; ++i) waiting[pass][i] = ConstWordQuads(advanced(input_runs, run, 48)).at[i];
    }
}

void store_inputs(int format) {
    UNROLL for (int pass = 0; pass < INPUT_PASSES; ++pass) {
        store_half(input_line(pass), waiting[pass][0]);
        store_half(input_line(pass) + PIECES + 1, waiting[pass][1]);
        const vec4 factors = input_terms(format, uintBitsToFloat(waiting[pass][2]));
        UNROLL for (int i = 0; i < 4; ++i) {
            if (uses_input_factor(format, i)) input_factors[input_plane(lane() & 1, i) + input_row(pass)] = factors[i];
        }
    }
}

Tile(float) half_dots(int which_run, int which_half, int row_tile, int channel_tile) {
    const bool whole_run = TILE_DEPTH == 32;
    const int inputs = team_memory() + INPUTS_AT + (which_run * ROWS + row_tile * TILE_ROWS) * LINE + which_half * (whole_run ? 1 : PIECES + 1);
    const int weights = team_memory() + channel_tile * TILE_COLUMNS * LINE + (whole_run ? 0 : which_half * PIECES);
    Tile(int) dots = Tile(int)(0);
    UNROLL for (int piece = 0; piece < PIECES; ++piece) {
        coopmat<int8_t, gl_ScopeSubgroup, TILE_ROWS, TILE_DEPTH, gl_MatrixUseA> left;
        coopmat<int8_t, gl_ScopeSubgroup, TILE_DEPTH, TILE_COLUMNS, gl_MatrixUseB> right;
        coopMatLoad(left, pool, inputs + piece, LINE, gl_CooperativeMatrixLayoutRowMajor);
        coopMatLoad(right, pool, weights + piece, LINE, gl_CooperativeMatrixLayoutColumnMajor);
        dots = coopMatMulAdd(left, right, dots);
    }
    return Tile(float)(dots);
}

// Which lane holds which sum is the driver's secret, so factors are loaded as tiles too, with a stride of 0.
Tile(float) of_channels(int index, int channel_tile) {
    Tile(float) factors;
    coopMatLoad(factors, weight_factors, weight_plane(index) + channel_tile * TILE_COLUMNS, 0, gl_CooperativeMatrixLayoutRowMajor);
    return factors;
}

Tile(float) of_rows(int index, int which_run, int row_tile) {
    Tile(float) factors;
    coopMatLoad(factors, input_factors, input_plane(which_run, index) + row_tile * TILE_ROWS, 0, gl_CooperativeMatrixLayoutColumnMajor);
    return factors;
}

// A driver that declined to unroll a loop over a lane's sums would keep all these tiles in memory.
#define EACH_SUM(step) step(0) step(1) step(2) step(3) step(4) step(5) step(6) step(7)

Tile(float) with_run(Tile(float) sum, int format, int which_run, int row_tile, int channel_tile) {
    const Tile(float) low = half_dots(which_run, 0, row_tile, channel_tile);
    const Tile(float) high = half_dots(which_run, 1, row_tile, channel_tile);
    const bool one_group = groups(format) == 1;
    const bool has_minima = kinds(format) == 2;
    const Tile(float) input_0 = of_rows(0, which_run, row_tile), input_1 = of_rows(1, which_run, row_tile);
    const Tile(float) scale_0 = of_channels(0, channel_tile), term_0 = of_rows(2, which_run, row_tile);
    Tile(float) scale_1 = scale_0, term_1 = term_0, minimum_0 = scale_0, minimum_1 = scale_0;
    if (!one_group) scale_1 = of_channels(1, channel_tile), term_1 = of_rows(3, which_run, row_tile);
    if (has_minima) minimum_0 = of_channels(2, channel_tile);
    if (has_minima && !one_group) minimum_1 = of_channels(3, channel_tile);
#define ADD_RUN(i) \
    sum[i] = add_run(sum[i], one_group, has_minima, vec4(scale_0[i], scale_1[i], minimum_0[i], minimum_1[i]), vec2(low[i], high[i]), \
                     vec4(input_0[i], input_1[i], term_0[i], term_1[i]));
    EACH_SUM(ADD_RUN)
    return sum;
}

float with_pair(float tree, float first, float second) {
    precise const float sum = tree + (first + second);
    return sum;
}

// Macros, for the same reason. There are one or two tiles.
#define FETCH(which_run, first_run) \
    UNROLL for (int j = 0; j < LANE_CHANNELS; ++j) { \
        fetched[which_run][j] = fetch_run(matrix, format, COLUMNS, first_channel + j * LANES + lane(), min(first_run + which_run, RUNS - 1)); \
    }
#define TAKE_RUN(i) \
    UNROLL for (int j = 0; j < LANE_CHANNELS; ++j) { \
        store_weights(format, decode_run(fetched[i][j], tables, format, min(run + i, RUNS - 1)), j * LANES + lane()); \
    } \
    FETCH(i, next) \
    if (i == 0) store_inputs(format); \
    if (i == 0 && AHEAD) fetch_inputs(next); \
    sync_team(); \
    if (RUNS % SPLITS == 0 || run + i < RUNS) { \
        sums[i][0] = with_run(sums[i][0], format, i, 0, 0); \
        if (TILES == 2) sums[i][TILES - 1] = with_run(sums[i][TILES - 1], format, i, ROW_TILES - 1, CHANNEL_TILES - 1); \
    } \
    sync_team();

/// Leaves the tree of the team's splits, from `first_split`, in its memory.
void multiply_splits(Address matrix, int format, int first_channel, int first_split) {
    FetchedRun fetched[2][LANE_CHANNELS];
    FETCH(0, first_split)
    FETCH(1, first_split)
    if (AHEAD) fetch_inputs(first_split);
    UNROLL for (int pass = 0; pass < INPUT_PASSES; ++pass) pool[team_memory() + input_line(pass) + PIECES] = uvec4(0);
    Tile(float) tree[TILES];
    UNROLL for (int tile = 0; tile < TILES; ++tile) tree[tile] = Tile(float)(0);
    ROLLED for (int split = first_split; split < first_split + TEAM_SPLITS; split += 2) {
        Tile(float) sums[2][TILES];
        UNROLL for (int tile = 0; tile < TILES; ++tile) sums[0][tile] = sums[1][tile] = Tile(float)(0);
        // Every team takes as many turns, since lavapipe makes a team's barrier one of the whole block.
        ROLLED for (int first = 0; first < RUNS; first += SPLITS) {
            const int run = first + split;
            if (!AHEAD) fetch_inputs(run);
            // The last step fetches runs that it does not use, since a branch would keep the loads from moving.
            const int next = first + SPLITS < RUNS ? run + SPLITS : first_split + TEAM_SPLITS - 2;
            TAKE_RUN(0)
            TAKE_RUN(1)
        }
        UNROLL for (int tile = 0; tile < TILES; ++tile) {
            const Tile(float) first = sums[0][tile], second = sums[1][tile];
            Tile(float) sum = tree[tile];
#define ADD_PAIR(i) sum[i] = with_pair(sum[i], first[i], second[i]);
            EACH_SUM(ADD_PAIR)
            tree[tile] = sum;
        }
    }
    sync_team();
    UNROLL for (int tile = 0; tile < TILES; ++tile) {
        const int place = tile / CHANNEL_TILES * TILE_ROWS * SUMS_STRIDE + tile % CHANNEL_TILES * (TILE_COLUMNS / 4);
        coopMatStore(tree[tile], pool, team_memory() + place, SUMS_STRIDE, gl_CooperativeMatrixLayoutRowMajor);
    }
}

/// Into totals[which].
void multiply(Address matrix, int format, int first_channel, int quads, int which) {
    ROLLED for (int split = 0; split < SPLITS; split += TEAMS * TEAM_SPLITS) {
        if (split > 0 || which > 0) barrier();
        multiply_splits(matrix, format, first_channel, split + team() * TEAM_SPLITS);
        barrier();
        ROLLED for (int item = thread(); item < ROWS * BLOCK_CHANNELS / 4; item += THREADS) {
            const int row = item >> log2_of(BLOCK_CHANNELS / 4);
            const int quad = item & (BLOCK_CHANNELS / 4 - 1);
            precise vec4 sum = split == 0 ? vec4(0) : totals[which][row][quad];
            UNROLL for (int i = 0; i < TEAMS / TREE_TEAMS; ++i) {
                const int place = i * TREE_TEAMS * TEAM_QUADS + row * SUMS_STRIDE + quad;
                precise vec4 tree = uintBitsToFloat(pool[place]);
                if (TREE_TEAMS == 2) tree += uintBitsToFloat(pool[place + TEAM_QUADS]);
                sum += tree;
            }
            totals[which][row][quad] = sum;
        }
    }
}

Run total(int which, int row, int first_quad) { return Run(totals[which][row][first_quad], totals[which][row][first_quad + 1]); }
