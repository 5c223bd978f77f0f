// op::Residual, with a block for each row. The shader that includes this has the push constants `stream`, `post_norm`,
// `next_norm`, `normed_values`, `normed_runs`, `scale` and `width`, numbers its further constants from 12, and defines
//
//   Run add_result(Run values, int row, int column)      those values plus a run of y

layout(constant_id = 8) const bool POST_NORMS = false;
layout(constant_id = 9) const bool SCALES = false;
layout(constant_id = 10) const float POST_EPSILON = 0;
layout(constant_id = 11) const float NEXT_EPSILON = 0;

#define EACH_RUN for (int column = 8 * thread(); column < width; column += 8 * THREADS)

Run add_result(Run values, int row, int column);

/// Unless it `adds`, y is zero.
void join_residual(int row, bool adds) {
    const Address stream_row = advanced(stream, row, 4 * width);
    float post_factor = 1;
    if (adds && POST_NORMS) {
        float squares = 0;
        EACH_RUN squares += sum_of_squares(add_result(Run(0), row, column));
        post_factor = inversesqrt(sum_block(squares) / width + POST_EPSILON);
    }
    float squares = 0;
    EACH_RUN {
        Run values = load_run(stream_row, column);
        if (adds && POST_NORMS) {
            values += matrixCompMult(add_result(Run(0), row, column) * post_factor, load_run(post_norm, column));
        } else if (adds) {
            values = add_result(values, row, column);
        }
        if (SCALES) values *= scale;
        if (adds || SCALES) store_run(stream_row, column, values);
        squares += sum_of_squares(values);
    }
    if (next_norm == 0) return;
    const float factor = inversesqrt(sum_block(squares) / width + NEXT_EPSILON);
    EACH_RUN store_values(InputRows(normed_values, normed_runs, width), row, column, matrixCompMult(load_run(stream_row, column) * factor, load_run(next_norm, column)));
}
