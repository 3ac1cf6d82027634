/* The loops that read all of a model's state or gradients in each step, for tensors on the host.
 *
 * numpy needs a pass for each cast and each operation, and these need one. The sums are of whole numbers, and exact,
 * so the compiler may vectorise them in any order. digest.py and fixed_point.py define the results.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define COLUMNS 4096 /* of the digest */
#define BLOCK 256    /* short, so that all rows stream from memory together */

#ifdef __x86_64__
#include <immintrin.h>
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

/* A column key is low + 2**32 * high. Of the product with `high`, only 32 bits count. */
static uint64_t digest_words(const int32_t *words, const int32_t *low, const uint32_t *high, int64_t count) {
    uint64_t wide = 0;
    uint32_t narrow = 0;
    for (int64_t i = 0; i < count; i++) {
        wide += (uint64_t)((int64_t)words[i] * low[i]);
        narrow += (uint32_t)words[i] * high[i];
    }
    return wide + ((uint64_t)narrow << 32);
}

#ifdef __x86_64__
/* Compilers widen the words before they multiply, and then fall behind the memory. `count` is a multiple of 8. */
__attribute__((target("avx2"))) static uint64_t digest_eights(const int32_t *words, const int32_t *low,
                                                              const uint32_t *high, int64_t count) {
    __m256i wide = _mm256_setzero_si256(), narrow = wide;
    for (int64_t i = 0; i < count; i += 8) {
        __builtin_prefetch((const void *)((uintptr_t)(words + i) + 2048));
        __m256i x = _mm256_loadu_si256((const void *)(words + i)), key = _mm256_loadu_si256((const void *)(low + i));
        __m256i odd = _mm256_mul_epi32(_mm256_srli_epi64(x, 32), _mm256_srli_epi64(key, 32));
        wide = _mm256_add_epi64(wide, _mm256_add_epi64(_mm256_mul_epi32(x, key), odd));
        narrow = _mm256_add_epi32(narrow, _mm256_mullo_epi32(x, _mm256_loadu_si256((const void *)(high + i))));
    }
    narrow = _mm256_add_epi32(narrow, _mm256_srli_epi64(narrow, 32));
    uint64_t lanes[4];
    _mm256_storeu_si256((void *)lanes, _mm256_add_epi64(wide, _mm256_slli_epi64(narrow, 32)));
    return lanes[0] + lanes[1] + lanes[2] + lanes[3];
}
#endif

static uint64_t digest_row(const int32_t *words, const int32_t *low, const uint32_t *high, int64_t count) {
    uint64_t total = 0;
    int64_t done = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) total = digest_eights(words, low, high, done = count - count % 8);
#endif
    return total + digest_words(words + done, low + done, high + done, count - done);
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

/* Returns the largest magnitude in `values` and `peak`, as float32 bits. */
VECTORISED static int32_t add_rounded(double *sums, const float *values, float scale, int32_t peak, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        int32_t bits;
        memcpy(&bits, values + i, sizeof bits);
        peak = Py_MAX(peak, bits & INT32_MAX);
        sums[i] += rintf(values[i] * scale);
    }
    return peak;
}

VECTORISED static int32_t largest_bits(const float *values, int32_t peak, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        int32_t bits;
        memcpy(&bits, values + i, sizeof bits);
        peak = Py_MAX(peak, bits & INT32_MAX);
    }
    return peak;
}

/* Adding `shift`, 1.5 * 2**52 grid steps, rounds to the grid and leaves the integer in the low bits. */
VECTORISED static void add_shifted(uint64_t *total, const float *values, double shift, int64_t count) {
    uint64_t zero, bits;
    memcpy(&zero, &shift, sizeof zero);
    for (int64_t i = 0; i < count; i++) {
        double shifted = (double)values[i] + shift;
        memcpy(&bits, &shifted, sizeof bits);
        total[i] += bits - zero;
    }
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

/* sum_rows(tuple of float32 rows, out, scale, limit) stops before a block whose peak reaches `limit`.
 * It returns how many elements it wrote, and the peak of all that it read. `out` may be one of the rows. */
static PyObject *sum_rows(PyObject *module, PyObject *args) {
    PyObject *tuple;
    Py_buffer out;
    float scale;
    int32_t limit, peak = 0;
    if (!PyArg_ParseTuple(args, "O!w*fi", &PyTuple_Type, &tuple, &out, &scale, &limit)) return NULL;
    int64_t count = PyTuple_Size(tuple), length = out.len / 4, done = 0;
    Py_buffer *rows = PyMem_Calloc(count, sizeof *rows);
    if (!rows) PyErr_NoMemory();
    for (int64_t r = 0; r < count && !PyErr_Occurred(); r++)
        if (!PyObject_GetBuffer(PyTuple_GetItem(tuple, r), rows + r, PyBUF_SIMPLE) && rows[r].len != out.len)
            PyErr_SetString(PyExc_ValueError, "The rows and the result differ in length.");
    if (!PyErr_Occurred()) {
        Py_BEGIN_ALLOW_THREADS
        while (done < length) {
            double sums[BLOCK] = {0};
            int64_t width = Py_MIN(BLOCK, length - done);
            for (int64_t r = 0; r < count; r++)
                peak = add_rounded(sums, (const float *)rows[r].buf + done, scale, peak, width);
            if (peak >= limit) break;
            for (int64_t i = 0; i < width; i++) ((float *)out.buf)[done + i] = (float)sums[i] * (1 / scale);
            done += width;
        }
        Py_END_ALLOW_THREADS
    }
    for (int64_t r = 0; rows && r < count; r++) PyBuffer_Release(rows + r);
    PyMem_Free(rows);
    PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : Py_BuildValue("Li", (long long)done, peak);
}

/* move(int64 total, float32 values, shift, limit) adds the values to the total and zeroes them. It stops before a block
 * whose peak reaches `limit`, and returns how many elements it moved, and the peak of all that it read. */
static PyObject *move(PyObject *module, PyObject *args) {
    Py_buffer total, values;
    double shift;
    int32_t limit, peak = 0;
    if (!PyArg_ParseTuple(args, "w*w*di", &total, &values, &shift, &limit)) return NULL;
    int64_t length = values.len / 4, done = 0;
    int fits = total.len == 8 * length;
    Py_BEGIN_ALLOW_THREADS
    while (fits && done < length) {
        int64_t width = Py_MIN(BLOCK, length - done);
        float *block = (float *)values.buf + done;
        if ((peak = largest_bits(block, peak, width)) >= limit) break;
        add_shifted((uint64_t *)total.buf + done, block, shift, width);
        memset(block, 0, 4 * width);
        done += width;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&total);
    PyBuffer_Release(&values);
    return fits ? Py_BuildValue("Li", (long long)done, peak)
                : PyErr_Format(PyExc_ValueError, "The values and the total differ in length.");
}

static PyMethodDef functions[] = {
    {"digest", digest, METH_VARARGS}, {"sum_squares", sum_squares, METH_VARARGS},
    {"sum_rows", sum_rows, METH_VARARGS}, {"move", move, METH_VARARGS}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_host_loops", .m_methods = functions};

PyMODINIT_FUNC PyInit__host_loops(void) { return PyModuleDef_Init(&definition); }
