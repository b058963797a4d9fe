// The module `_pyllama_native.cpu`: what this CPU can do. It stands apart from the main extension
// because merely loading a llama.cpp compiled for a better CPU can raise SIGILL.
// The names are those of ggml's `ggml_cpu_has_*`, where it has one.

#include <Python.h>

#include <string>

#if defined(__x86_64__)
#include <cpuid.h>

static std::string supported() {
    enum { EAX, EBX, ECX, EDX };
    // A feature is usable only if the operating system saves its registers. These bits of XCR0
    // say that it does.
    enum : unsigned { PLAIN = 0, YMM = 0x6, ZMM = 0xe6, TILES = 0x60000 };
    static const struct {
        const char *name;
        unsigned leaf, subleaf, reg, bit, state;
    } features[] = {
        {"sse3", 1, 0, ECX, 0, PLAIN},         {"ssse3", 1, 0, ECX, 9, PLAIN},
        {"sse4_1", 1, 0, ECX, 19, PLAIN},      {"sse4_2", 1, 0, ECX, 20, PLAIN},
        {"movbe", 1, 0, ECX, 22, PLAIN},       {"popcnt", 1, 0, ECX, 23, PLAIN},
        {"fma", 1, 0, ECX, 12, YMM},           {"avx", 1, 0, ECX, 28, YMM},
        {"f16c", 1, 0, ECX, 29, YMM},          {"bmi1", 7, 0, EBX, 3, PLAIN},
        {"avx2", 7, 0, EBX, 5, YMM},           {"bmi2", 7, 0, EBX, 8, PLAIN},
        {"gfni", 7, 0, ECX, 8, PLAIN},         {"avx_vnni", 7, 1, EAX, 4, YMM},
        {"avx512", 7, 0, EBX, 16, ZMM},        {"avx512_dq", 7, 0, EBX, 17, ZMM},
        {"avx512_bw", 7, 0, EBX, 30, ZMM},     {"avx512_vl", 7, 0, EBX, 31, ZMM},
        {"avx512_vbmi", 7, 0, ECX, 1, ZMM},    {"avx512_vbmi2", 7, 0, ECX, 6, ZMM},
        {"avx512_vnni", 7, 0, ECX, 11, ZMM},   {"avx512_bitalg", 7, 0, ECX, 12, ZMM},
        {"avx512_popcnt", 7, 0, ECX, 14, ZMM}, {"avx512_bf16", 7, 1, EAX, 5, ZMM},
        {"avx512_fp16", 7, 0, EDX, 23, ZMM},   {"amx_int8", 7, 0, EDX, 25, TILES},
    };
    unsigned r[4] = {}, saved = 0;
    __get_cpuid(1, &r[EAX], &r[EBX], &r[ECX], &r[EDX]);
    if (r[ECX] & bit_OSXSAVE) {
        __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    }
    std::string names;
    for (const auto &f : features) {
        bool has = __get_cpuid_count(f.leaf, f.subleaf, &r[EAX], &r[EBX], &r[ECX], &r[EDX]) &&
                   (r[f.reg] >> f.bit & 1) && (saved & f.state) == f.state;
        names += std::string(has ? " +" : " -") + f.name;
    }
    return names;
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static std::string supported() {
    static const struct {
        const char *name;
        unsigned long word, bit;
    } features[] = {
        {"atomics", AT_HWCAP, 8},       {"fp16_va", AT_HWCAP, 10}, {"rcpc", AT_HWCAP, 15},
        {"dotprod", AT_HWCAP, 20},      {"sve", AT_HWCAP, 22},     {"sve2", AT_HWCAP2, 1},
        {"matmul_int8", AT_HWCAP2, 13}, {"bf16", AT_HWCAP2, 14},   {"sme", AT_HWCAP2, 23},
    };
    std::string names;
    for (const auto &f : features) {
        names += std::string(getauxval(f.word) >> f.bit & 1 ? " +" : " -") + f.name;
    }
    return names;
}

#else
static std::string supported() { return ""; }
#endif

// FEATURES reads like "+avx +avx2 -avx512".
static int execute(PyObject *module) {
    return PyModule_AddStringConstant(module, "FEATURES", supported().c_str());
}

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, reinterpret_cast<void *>(execute)},
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, nullptr},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "cpu", nullptr, 0, nullptr, slots};

PyMODINIT_FUNC PyInit_cpu() { return PyModuleDef_Init(&definition); }
