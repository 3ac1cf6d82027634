/* The two loops that read all of a model's state in each step, for tensors on the host.
 *
 * numpy needs a pass for each cast and each operation, and these need one. The sums are of integers modulo 2**64,
 * so the compiler may vectorise them in any order. digest.py and fixed_point.py define the results.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <string.h>

#define COLUMNS 4096

#ifdef __x86_64__
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

/* A column key is low + 2**32 * high. Of the product with `high`, only 32 bits count. */
VECTORISED static uint64_t digest_row(const int32_t *words, const int32_t *low, const uint32_t *high, int64_t count) {
    uint64_t wide = 0;
    uint32_t narrow = 0;
    for (int64_t i = 0; i < count; i++) {
        wide += (uint64_t)((int64_t)words[i] * low[i]);
        narrow += (uint32_t)words[i] * high[i];
    }
    return wide + ((uint64_t)narrow << 32);
}

/* Adding 2**52 in float64 rounds a square to an integer, which is then the low bits. */
VECTORISED static uint64_t add_squares(const float *values, float scale, int64_t count) {
    uint64_t total = 0;
    for (int64_t i = 0; i < count; i++) {
        float scaled = values[i] * scale, square = scaled * scaled;
        double shifted = (double)square + 0x1p52;
        uint64_t bits;
        memcpy(&bits, &shifted, sizeof bits);
        total += bits - UINT64_C(0x4330000000000000);
    }
    return total;
}

/* digest(int32 words, the first one's position, int64 row keys, int32 low and then high halves of the column keys) */
static PyObject *digest(PyObject *module, PyObject *args) {
    Py_buffer words, row_keys, halves;
    long long first;
    if (!PyArg_ParseTuple(args, "y*Ly*y*", &words, &first, &row_keys, &halves)) return NULL;
    int64_t count = words.len / 4;
    int fits = first >= 0 && first <= row_keys.len / 8 * COLUMNS - count && halves.len == 8 * COLUMNS;
    uint64_t total = 0;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t done = 0, width; fits && done < count; done += width) {
        int64_t row = (first + done) / COLUMNS, column = (first + done) % COLUMNS;
        const int32_t *low = (const int32_t *)halves.buf + column;
        width = Py_MIN(COLUMNS - column, count - done);
        total += digest_row((const int32_t *)words.buf + done, low, (const uint32_t *)low + COLUMNS, width) *
                 ((const uint64_t *)row_keys.buf)[row];
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&words);
    PyBuffer_Release(&row_keys);
    PyBuffer_Release(&halves);
    return fits ? PyLong_FromUnsignedLongLong(total) : PyErr_Format(PyExc_ValueError, "The keys do not cover the words.");
}

/* sum_squares(float32 values, scale) */
static PyObject *sum_squares(PyObject *module, PyObject *args) {
    Py_buffer values;
    float scale;
    uint64_t total;
    if (!PyArg_ParseTuple(args, "y*f", &values, &scale)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    total = add_squares(values.buf, scale, values.len / 4);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&values);
    return PyLong_FromUnsignedLongLong(total);
}

static PyMethodDef functions[] = {{"digest", digest, METH_VARARGS}, {"sum_squares", sum_squares, METH_VARARGS}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_host_loops", .m_methods = functions};

PyMODINIT_FUNC PyInit__host_loops(void) { return PyModuleDef_Init(&definition); }
