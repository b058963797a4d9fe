// Left to itself, the back end takes every product of 32 tokens or more, even where ggml's own
// kernels are faster, and computes it on OpenBLAS's threads. Those fight with OpenMP's for the
// cores. They also belong to the whole process, so contexts overwrite each other's thread count,
// and a fork during a product hangs.
//
// So the back end gets only the products that it wins, and OpenBLAS runs on the thread that calls
// it. We cut the weights into strips of rows, and share those out in the context's OpenMP team.
// With two threads and a matrix of 1,024 rows:
//
//     rows 0-255, 256-511, 512-767, 768-1023     four strips, each taken by whichever is free
//     strip x tokens -> the thread's own buffer  by the back end, unchanged, on one thread
//     that buffer -> the same rows of the result
#include "platform/blas.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "ggml-backend.h"
#include "guard/python_error.h"
#include "platform/openmp.h"

namespace pyllama::blas {
namespace {

constexpr int64_t LONGEST_STRIP = 256;  // so that a strip is still in a cache once it is unpacked
constexpr int64_t STRIP_STEP = 16;  // OpenBLAS's kernels work on blocks of up to this many rows

Use use = Use::NEVER;

// The back end unpacks the weights to floats for each product, which only a large batch repays.
// ggml's kernels for F16 and for the K types are about as fast as OpenBLAS, or faster.
// docs/performance.md has the figures.
bool wins(ggml_type weights, int64_t tokens) { return weights == GGML_TYPE_Q8_0 && tokens >= 128; }

// OpenBLAS is ahead only with its kernels for AVX-512. It is asked which it chose, because it takes
// slower ones on a CPU that is newer than itself.
bool is_avx512(std::string_view kernels) {
    return kernels == "SkylakeX" || kernels == "Cooperlake" || kernels == "SapphireRapids";
}

// fork() waits for the strips in progress, since OpenBLAS takes locks of its own. It has by then
// taken the locks that were registered later, and no thread takes one of those within a strip.
std::mutex gate;
std::atomic<int> strips_in_progress{0};
[[maybe_unused]] const int registered = pthread_atfork(
    [] {
        gate.lock();
        while (strips_in_progress) std::this_thread::sleep_for(std::chrono::microseconds(100));
    },
    [] { gate.unlock(); }, [] { gate.unlock(); });

struct InProgress {
    InProgress() {
        std::lock_guard passing(gate);
        strips_in_progress++;
    }
    ~InProgress() { strips_in_progress--; }
};

// The back end's own functions, which ours replace.
struct {
    ggml_backend_dev_t device;
    bool (*supports)(ggml_backend_dev_t, const ggml_tensor *);
    ggml_backend_t (*start)(ggml_backend_dev_t, const char *);
    void * (*find)(ggml_backend_reg_t, const char *);
    ggml_backend_set_n_threads_t set_threads;
} original;

// llama.cpp sets a back end's thread count before each graph, on the thread that computes it.
thread_local int team_size = 1;

// What a thread needs to compute strips: an instance of the back end, and a graph of one node.
class Worker {
public:
    Worker() {
        original.set_threads(backend.get(), 1);
        ggml_graph_add_node(graph, &part);
    }

    void multiply(const ggml_tensor & product, int64_t first, int64_t rows) {
        ggml_tensor strip = *product.src[0];
        strip.data = static_cast<char *>(strip.data) + first * strip.nb[1];
        strip.ne[1] = rows;

        const int64_t tokens = ggml_nrows(&product);
        results.resize(std::max<size_t>(results.size(), rows * tokens));
        part = product;
        part.src[0] = &strip;
        part.data = results.data();
        part.ne[0] = rows;
        for (int i = 1; i < GGML_MAX_DIMS; i++) part.nb[i] = part.nb[i - 1] * part.ne[i - 1];
        {
            InProgress counted;
            ggml_backend_graph_compute(backend.get(), graph);
        }
        float * const target = static_cast<float *>(product.data) + first;
        for (int64_t token = 0; token < tokens; token++) {
            std::copy_n(&results[token * rows], rows, target + token * product.ne[0]);
        }
    }

private:
    const std::unique_ptr<ggml_backend, decltype(&ggml_backend_free)> backend{
        original.start(original.device, nullptr), ggml_backend_free};
    std::vector<char> memory = std::vector<char>(ggml_graph_overhead_custom(1, false));
    const std::unique_ptr<ggml_context, decltype(&ggml_free)> context{
        ggml_init({memory.size(), memory.data(), /*no_alloc=*/true}), ggml_free};
    ggml_cgraph * const graph = ggml_new_graph_custom(context.get(), 1, false);
    ggml_tensor part{};
    std::vector<float> results;
};

struct Job {
    const ggml_tensor & product;
    const int64_t strip_rows;
    std::atomic<int64_t> next_row{0};
    std::atomic<bool> out_of_memory{false};
};

void take_strips(void * data) {
    Job & job = *static_cast<Job *>(data);
    const int64_t rows = job.product.ne[0];
    try {
        thread_local Worker worker;
        for (int64_t first; (first = job.next_row.fetch_add(job.strip_rows)) < rows;) {
            worker.multiply(job.product, first, std::min(job.strip_rows, rows - first));
        }
    } catch (const std::bad_alloc &) {
        job.out_of_memory = true;
    }
}

int64_t divide_up(int64_t whole, int64_t part) { return (whole + part - 1) / part; }

ggml_status compute(ggml_backend_t, ggml_cgraph * graph) {
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        const ggml_tensor & node = *ggml_graph_node(graph, i);
        if (node.op != GGML_OP_MUL_MAT || !(node.flags & GGML_TENSOR_FLAG_COMPUTE)) continue;
        const int64_t strips = team_size * divide_up(node.ne[0], team_size * LONGEST_STRIP);
        Job job{node, STRIP_STEP * divide_up(node.ne[0], strips * STRIP_STEP)};
        openmp::run_on_team(team_size, take_strips, &job);
        if (job.out_of_memory) return GGML_STATUS_ALLOC_FAILED;
    }
    return GGML_STATUS_SUCCESS;
}

bool supports(ggml_backend_dev_t device, const ggml_tensor * node) {
    if (node->op == GGML_OP_OUT_PROD || !original.supports(device, node)) return false;
    if (node->op != GGML_OP_MUL_MAT) return true;  // a view, which computes nothing
    if (use == Use::NEVER || !ggml_is_matrix(node->src[0]) || !ggml_is_contiguous(node)) {
        return false;
    }
    return use == Use::ALWAYS || wins(node->src[0]->type, node->ne[1]);
}

// ggml's objects begin with a table of functions, whose layout is private and changes between
// versions. To learn which entry a public function calls, we hand it a decoy whose every entry
// notes its own index.
thread_local size_t called;
template <size_t Index> void * note(void *, void *) {
    called = Index;
    return nullptr;
}
template <size_t... Index> auto decoy(std::index_sequence<Index...>) {
    return std::array{&note<Index>...};
}

// Replaces the entry of `object` that `caller` calls, and returns what was there.
template <class Object, class Result, class Argument>
auto replace(Object * object, Result (*caller)(Object *, Argument),
             Result (*replacement)(Object *, Argument)) {
    auto entries = decoy(std::make_index_sequence<64>());
    caller(reinterpret_cast<Object *>(entries.data()), nullptr);
    return std::exchange(reinterpret_cast<decltype(replacement) *>(object)[called], replacement);
}

ggml_backend_t start(ggml_backend_dev_t device, const char * params) {
    ggml_backend_t backend = original.start(device, params);
    if (backend) replace(backend, ggml_backend_graph_compute_async, compute);
    return backend;
}

constexpr char SET_THREADS[] = "ggml_backend_set_n_threads";
void set_threads(ggml_backend_t, int count) { team_size = std::max(count, 1); }

void * find(ggml_backend_reg_t registration, const char * name) {
    if (!strcmp(name, SET_THREADS)) return reinterpret_cast<void *>(set_threads);
    return original.find(registration, name);
}

// How much of what was asked this OpenBLAS can do. If it is to be used, it is set to one thread.
Use prepare_openblas(Use asked, ggml_backend_dev_t device) {
    // NumPy has an OpenBLAS of its own, so we look only in what the back end's library links to.
    Dl_info file;
    void * library = dladdr(device, &file) ? dlopen(file.dli_fname, RTLD_NOW) : nullptr;
    if (!library || asked == Use::NEVER) return Use::NEVER;
    const auto kernels = reinterpret_cast<char * (*)()>(dlsym(library, "openblas_get_corename"));
    const auto threading = reinterpret_cast<int (*)()>(dlsym(library, "openblas_get_parallel"));
    const auto set = reinterpret_cast<void (*)(int)>(dlsym(library, "openblas_set_num_threads"));
    // An OpenBLAS that was built without threads may have no locks either.
    if (!kernels || !threading || !set || !threading()) return Use::NEVER;
    if (asked == Use::WHERE_IT_WINS && !(is_avx512(kernels()) && openmp::used_by_ggml())) {
        return Use::NEVER;
    }
    set(1);  // now, because a change of the count frees buffers without a lock
    return asked;
}

}  // namespace

Use wanted() {
    const char * text = getenv("PYLLAMA_BLAS");
    if (!text || !*text) return Use::WHERE_IT_WINS;
    if (!strcmp(text, "0")) return Use::NEVER;
    if (!strcmp(text, "1")) return Use::ALWAYS;
    throw PythonError("ValueError", "PYLLAMA_BLAS must be 1, 0 or unset, not '", text, "'");
}

void adopt(Use asked) {
    ggml_backend_dev_t device = ggml_backend_dev_by_name("BLAS");
    if (!device || strcmp(ggml_backend_dev_description(device), "OpenBLAS")) return;
    use = prepare_openblas(asked, device);
    ggml_backend_reg_t registration = ggml_backend_dev_backend_reg(device);
    original.device = device;
    original.set_threads = reinterpret_cast<ggml_backend_set_n_threads_t>(
        ggml_backend_reg_get_proc_address(registration, SET_THREADS));
    original.supports = replace(device, ggml_backend_dev_supports_op, supports);
    original.start = replace(device, ggml_backend_dev_init, start);
    original.find = replace(registration, ggml_backend_reg_get_proc_address, find);
}

}  // namespace pyllama::blas
