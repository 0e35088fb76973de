/* The peer of the C header: a row-major float loop over the same weights, as Tensile runs them.
 * Unlike Tensile it allocates nothing, and it checks no predicate. */

#include <math.h>
#include <stdint.h>

#include "selector.h"

enum { FEATURES = 12, WIDEST = 4096 };

/* Returns where the next layer's weights start. */
static const float *layer(const float *weights, const float *x, int in, float *y, int out)
{
    const float *biases = weights + in * out;
    for (int o = 0; o < out; o++) {
        float sum = biases[o];
        for (int i = 0; i < in; i++)
            sum += weights[o * in + i] * x[i];
        y[o] = sum;
    }
    return biases + out;
}

static int64_t clamped(int64_t x, int64_t most) { return x < most ? x : most; }

/* `weights` holds the scaler and then each layer. `widths` holds two numbers for each block. */
static int plain_pick(const float *weights, const int *widths, int blocks, const int64_t *size)
{
    const int64_t m = clamped(size[0], 16384), n = clamped(size[1], 16384);
    const int64_t b = clamped(size[2], 32), k = clamped(size[3], 16384);
    const float g = m * n * k / 1e9f, r = (m * n + m * k + k * n) / 1e6f;
    const float features[] = { m, n, k, b, logf(m * n), m % 256, n % 256, k % 256, b, g, r, g / r };
    float x[WIDEST], hidden[WIDEST], y[WIDEST], res[WIDEST];
    int in = FEATURES, top = 0;
    for (int i = 0; i < FEATURES; i++)
        x[i] = (features[i] - weights[i]) / weights[FEATURES + i];
    weights += 2 * FEATURES;
    for (int block = 0; block < blocks; block++) {
        const int width = widths[2 * block], out = widths[2 * block + 1];
        weights = layer(weights, x, in, hidden, width);
        for (int i = 0; i < width; i++)
            hidden[i] = hidden[i] > 0 ? hidden[i] : 0;
        weights = layer(weights, hidden, width, y, out);
        weights = layer(weights, x, in, res, out);
        for (int i = 0; i < out; i++)
            x[i] = y[i] + res[i] > 0 ? y[i] + res[i] : 0;
        in = out;
    }
    layer(weights, x, in, y, mlp_select_count);
    for (int i = 1; i < mlp_select_count; i++)
        top = y[i] > y[top] ? i : top;
    return top;
}

void plain_picks(
    const int64_t *sizes, int rows, int *picks, const float *weights, const int *widths, int blocks)
{
    for (int i = 0; i < rows; i++)
        picks[i] = plain_pick(weights, widths, blocks, sizes + 4 * i);
}

void header_picks(const int64_t *sizes, int rows, int *picks)
{
    for (int i = 0; i < rows; i++, sizes += 4)
        picks[i] = mlp_select_pick(sizes[0], sizes[1], sizes[2], sizes[3]);
}
