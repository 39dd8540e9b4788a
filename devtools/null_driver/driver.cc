// A CUDA driver that accepts work and does none, so that XLA's real GPU runtime runs with no GPU.
// It checks each launch against the card's limits and counts every call. Downloads read as zeros.
// Calls that are not defined here are stubs that __init__.py writes: they are counted and return success.
#include <cuda.h>
#include <elf.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace {
#define FACT(name) [] { static const long fact = atol(getenv("NULL_GPU_" #name)); return fact; }()
using Clock = std::chrono::steady_clock;

struct Function { std::string name; int shared_limit = 49152; };
struct Module { std::map<std::string, size_t> symbols; };
struct Graph { std::vector<Graph *> nodes; int own = 0; int kernels() const { int n = own; for (auto *g : nodes) n += g->kernels(); return n; } };
struct Stream { Graph *capture = nullptr; Clock::time_point idle; bool after_callback = false; };
struct Event { Clock::time_point reached; };

std::recursive_mutex lock;
using Hold = std::lock_guard<std::recursive_mutex>;
std::map<std::string, long> counts;
std::map<CUdeviceptr, size_t> host_blocks, device_blocks;
std::map<CUdeviceptr, int> owners;
long used[8];
thread_local CUcontext current;
char contexts[8];

void count(const std::string &name, long n = 1) { Hold hold(lock); counts[name] += n; }
int device() { return current ? (char *)current - contexts : 0; }
void *handle() { return calloc(1, 256); }
void *reserve(size_t n, int access = PROT_NONE, size_t align = 1 << 21) {  // Device memory is address space only.
  auto p = (uintptr_t)mmap(nullptr, n + align, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  Hold hold(lock);
  owners[p] = device();
  return (void *)((p + align - 1) / align * align);
}
bool take(long n) {
  Hold hold(lock);
  if (used[device()] + n > FACT(BYTES)) return false;
  counts["peak bytes"] = std::max(counts["peak bytes"], used[device()] += n);
  return true;
}
// What a real driver keeps for itself. These are round guesses at a large card's, which no card has confirmed.
const long kContextBytes = 512 << 20, kCommunicatorBytes = 384 << 20, kGraphKernelBytes = 8 << 10;
Stream default_stream;
Stream &stream(CUstream s) { return (uintptr_t)s > 2 ? *(Stream *)s : default_stream; }
// Calls back once the graphs before it have had their time.
void call_back(CUstream s, CUhostFn function, void *data) {
  if (!FACT(BUSY_US)) return function(data);
  static auto &guard = *new std::mutex;  // Never destroyed, since the thread outlives `main`.
  static auto &wake = *new std::condition_variable;
  static auto &queue = *new std::multimap<Clock::time_point, std::pair<CUhostFn, void *>>;
  static bool started = (std::thread([] {
    for (std::unique_lock held(guard);;) {
      if (queue.empty()) { wake.wait(held); continue; }
      if (auto due = queue.begin()->first; due > Clock::now()) { wake.wait_until(held, due); continue; }
      auto [function, data] = queue.extract(queue.begin()).mapped();
      held.unlock(), function(data), held.lock();
    }
  }).detach(), true);
  std::lock_guard held(guard);
  queue.insert({stream(s).idle, {function, data}});
  wake.notify_one();
}
// A card reads an upload's source only when its stream gets there. No wait may end before that, however late the
// thread of callbacks is, or the host's rightful reuse of the source would count as an overwrite.
struct Upload { const void *source; std::string content; };
auto &uploads = *new std::multimap<Clock::time_point, Upload>;
void read_due_uploads(void * = nullptr) {
  Hold hold(lock);
  for (auto it = uploads.begin(); it != uploads.end() && it->first <= Clock::now(); it = uploads.erase(it)) {
    auto &[source, content] = it->second;
    count("late uploads");
    count("uploads overwritten", memcmp(source, content.data(), content.size()) != 0);
  }
}
void queue_upload(CUstream s, const void *source, size_t n) {
  // XLA uploads a NumPy argument from a buffer of its own, which the callback just before it has yet to fill.
  if (std::exchange(stream(s).after_callback, false) || stream(s).idle <= Clock::now()) return;
  { Hold hold(lock); uploads.insert({stream(s).idle, {source, {(const char *)source, n}}}); }
  call_back(s, read_due_uploads, nullptr);
}
CUresult ready(Clock::time_point when) { return when > Clock::now() ? CUDA_ERROR_NOT_READY : (read_due_uploads(), CUDA_SUCCESS); }
void wait_for(Clock::time_point when) { std::this_thread::sleep_until(when), read_due_uploads(); }
Graph *capturing(CUstream s) { return stream(s).capture; }
Graph *node(CUgraph g, int kernels) { auto *n = new Graph{{}, kernels}; ((Graph *)g)->nodes.push_back(n); return n; }
void issue(CUstream s) { if (auto *g = capturing(s)) node((CUgraph)g, 1); else count("loose kernels"); }
CUresult check(CUfunction f, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned shared) {
  auto *function = (Function *)f;
  if (x && y && z && y < 65536 && z < 65536 && threads <= 1024 && (!f || (int)shared <= function->shared_limit)) return CUDA_SUCCESS;
  fprintf(stderr, "null driver: bad launch of %s: grid %u %u %u, %u threads, %u shared\n", f ? function->name.c_str() : "?", x, y, z, threads, shared);
  return CUDA_ERROR_INVALID_VALUE;
}
CUresult check(const CUDA_KERNEL_NODE_PARAMS *p) {
  return check(p->func, p->gridDimX, p->gridDimY, p->gridDimZ, p->blockDimX * p->blockDimY * p->blockDimZ, p->sharedMemBytes);
}
Module *load(const void *image) {
  auto *module = new Module;
  auto *base = (const char *)image;
  if (memcmp(base, ELFMAG, SELFMAG)) return module;
  auto *header = (const Elf64_Ehdr *)base;
  auto *sections = (const Elf64_Shdr *)(base + header->e_shoff);
  for (int i = 0; i < header->e_shnum; i++) {
    if (sections[i].sh_type != SHT_SYMTAB) continue;
    auto *symbols = (const Elf64_Sym *)(base + sections[i].sh_offset);
    for (size_t j = 0; j < sections[i].sh_size / sizeof(Elf64_Sym); j++)
      module->symbols[base + sections[sections[i].sh_link].sh_offset + symbols[j].st_name] = symbols[j].st_size;
  }
  return module;
}
bool within(std::map<CUdeviceptr, size_t> &blocks, CUdeviceptr p, CUdeviceptr *base = nullptr, size_t *size = nullptr) {
  Hold hold(lock);
  auto it = blocks.upper_bound(p);
  if (it == blocks.begin() || (--it, p >= it->first + it->second)) return false;
  if (base) *base = it->first;
  if (size) *size = it->second;
  return true;
}
}  // namespace

#define CALL(name, parameters, ...) CUresult name parameters { count(__func__); __VA_ARGS__; return CUDA_SUCCESS; }
#define LIBRARY(name, parameters, ...) int name parameters { count(__func__); __VA_ARGS__; return 0; }

extern "C" {
void null_count(const char *name) { count(name); }
const char *null_report() {
  static std::string text;
  Hold hold(lock);
  text = "{";
  for (auto &[name, n] : counts) text += (text.size() > 1 ? ",\"" : "\"") + name + "\":" + std::to_string(n);
  return (text += "}").c_str();
}

static void write_report() {
  if (const char *path = getenv("NULL_GPU_REPORT")) {
    Hold hold(lock);
    std::string draft = std::string(path) + ".new";
    FILE *file = fopen(draft.c_str(), "w");
    fputs(null_report(), file), fclose(file), rename(draft.c_str(), path);
  }
}

// Devices and contexts
CALL(cuDriverGetVersion, (int *v), *v = FACT(CUDA))
CALL(cuDeviceGetCount, (int *n), *n = FACT(COUNT))
CALL(cuDeviceGet, (CUdevice *d, int i), *d = i)
CALL(cuDeviceGetName, (char *name, int n, CUdevice), snprintf(name, n, "%s", getenv("NULL_GPU_NAME")))
CALL(cuDeviceGetPCIBusId, (char *id, int n, CUdevice d), snprintf(id, n, "0000:%02x:00.0", d + 1))
CALL(cuDeviceTotalMem, (size_t *n, CUdevice), *n = FACT(BYTES))
CALL(cuDeviceCanAccessPeer, (int *yes, CUdevice, CUdevice), *yes = 1)
CUresult cuDeviceGetAttribute(int *v, CUdevice_attribute a, CUdevice) {
  switch (a) {
#define IS(name, value) case CU_DEVICE_ATTRIBUTE_##name: *v = value; break;
    IS(COMPUTE_CAPABILITY_MAJOR, FACT(CAPABILITY) / 10) IS(COMPUTE_CAPABILITY_MINOR, FACT(CAPABILITY) % 10) IS(MULTIPROCESSOR_COUNT, FACT(CORES))
    IS(MAX_THREADS_PER_MULTIPROCESSOR, FACT(THREADS)) IS(MAX_THREADS_PER_BLOCK, 1024) IS(WARP_SIZE, 32)
    IS(MAX_BLOCK_DIM_X, 1024) IS(MAX_BLOCK_DIM_Y, 1024) IS(MAX_BLOCK_DIM_Z, 64)
    IS(MAX_GRID_DIM_X, 2147483647) IS(MAX_GRID_DIM_Y, 65535) IS(MAX_GRID_DIM_Z, 65535)
    IS(MAX_SHARED_MEMORY_PER_BLOCK, 49152) IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, FACT(SHARED_BYTES))
    IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, FACT(SHARED_BYTES) + 1024) IS(RESERVED_SHARED_MEMORY_PER_BLOCK, 1024)
    IS(MAX_REGISTERS_PER_BLOCK, 65536) IS(MAX_REGISTERS_PER_MULTIPROCESSOR, 65536) IS(MAX_BLOCKS_PER_MULTIPROCESSOR, 32)
    IS(CLOCK_RATE, FACT(KHZ)) IS(MEMORY_CLOCK_RATE, FACT(GB_PER_SECOND) * 1000) IS(GLOBAL_MEMORY_BUS_WIDTH, 4000)
    IS(L2_CACHE_SIZE, FACT(L2_BYTES)) IS(UNIFIED_ADDRESSING, 1) IS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1)
    IS(CAN_MAP_HOST_MEMORY, 1) IS(MEMORY_POOLS_SUPPORTED, 1) IS(CAN_USE_64_BIT_STREAM_MEM_OPS, 1)
    default: *v = 0;
  }
  return CUDA_SUCCESS;
}
CALL(cuDevicePrimaryCtxGetState, (CUdevice, unsigned *flags, int *active), *flags = *active = 0)
CALL(cuDevicePrimaryCtxRetain, (CUcontext *c, CUdevice d), *c = (CUcontext)(contexts + d); used[d] = std::max(used[d], kContextBytes))
CUresult cuCtxSetCurrent(CUcontext c) { current = c; return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *c) { *c = current; return CUDA_SUCCESS; }
CALL(cuCtxPushCurrent, (CUcontext c), current = c)
CALL(cuCtxGetDevice, (CUdevice *d), *d = device())
CALL(cuCtxGetStreamPriorityRange, (int *low, int *high), *low = 0; *high = -5)
CALL(cuGetErrorName, (CUresult, const char **s), *s = "NULL_DRIVER_ERROR")
CALL(cuGetErrorString, (CUresult, const char **s), *s = "refused by the null driver")

// Memory
CALL(cuMemGetInfo, (size_t *left, size_t *total), *total = FACT(BYTES); *left = *total - used[device()])
CALL(cuMemAlloc, (CUdeviceptr *p, size_t n), if (!take(n)) return CUDA_ERROR_OUT_OF_MEMORY; Hold hold(lock); device_blocks[*p = (CUdeviceptr)reserve(n)] = n)
CALL(cuMemFree, (CUdeviceptr p), Hold hold(lock); take(-device_blocks[p]); device_blocks.erase(p))
CALL(cuMemHostAlloc, (void **p, size_t n, unsigned), Hold hold(lock); host_blocks[(CUdeviceptr)(*p = reserve(n, PROT_READ | PROT_WRITE))] = n)
CALL(cuMemHostGetDevicePointer, (CUdeviceptr *d, void *p, unsigned), *d = (CUdeviceptr)p)
CALL(cuMemGetAllocationGranularity, (size_t *n, const CUmemAllocationProp *, CUmemAllocationGranularity_flags), *n = 1 << 21)
CALL(cuMemAddressReserve, (CUdeviceptr *p, size_t n, size_t, CUdeviceptr, unsigned long long), Hold hold(lock); device_blocks[*p = (CUdeviceptr)reserve(n)] = n)
CALL(cuMemCreate, (CUmemGenericAllocationHandle *h, size_t n, const CUmemAllocationProp *, unsigned long long), if (!take(n)) return CUDA_ERROR_OUT_OF_MEMORY; *h = (uintptr_t) new size_t(n))
CALL(cuMemRelease, (CUmemGenericAllocationHandle h), take(-*(size_t *)h))
CALL(cuMemGetAddressRange, (CUdeviceptr *base, size_t *n, CUdeviceptr p), if (!within(device_blocks, p, base, n)) return CUDA_ERROR_NOT_FOUND)
CUresult cuPointerGetAttribute(void *out, CUpointer_attribute a, CUdeviceptr p) {
  bool on_host = within(host_blocks, p);
  if (!on_host && !within(device_blocks, p) && a == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) return CUDA_ERROR_INVALID_VALUE;
  Hold hold(lock);
  auto after = owners.upper_bound(p);
  int owner = after == owners.begin() ? 0 : std::prev(after)->second;
  if (a == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *(int *)out = owner;
  if (a == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(unsigned *)out = on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  if (a == CU_POINTER_ATTRIBUTE_CONTEXT) *(CUcontext *)out = (CUcontext)(contexts + owner);
  return CUDA_SUCCESS;
}
CALL(cuMemcpyHtoDAsync, (CUdeviceptr, const void *from, size_t n, CUstream s), count("bytes up", n); queue_upload(s, from, n))
CALL(cuMemcpyDtoHAsync, (void *to, CUdeviceptr, size_t n, CUstream), count("bytes down", n); memset(to, 0, n); write_report())
CALL(cuMemcpyDtoH, (void *to, CUdeviceptr, size_t n), count("bytes down", n); memset(to, 0, n))

// Streams and events: a graph takes BUSY_US, and all other work is done at once
CALL(cuStreamCreate, (CUstream *s, unsigned), *s = (CUstream) new Stream)
CALL(cuStreamCreateWithPriority, (CUstream *s, unsigned, int), *s = (CUstream) new Stream)
CALL(cuStreamGetCtx, (CUstream, CUcontext *c), *c = current ? current : (CUcontext)contexts)
CALL(cuEventCreate, (CUevent *e, unsigned), *e = (CUevent) new Event)
CALL(cuEventRecord, (CUevent e, CUstream s), stream(s).after_callback = false; ((Event *)e)->reached = stream(s).idle)
CALL(cuStreamWaitEvent, (CUstream s, CUevent e, unsigned), stream(s).after_callback = false; stream(s).idle = std::max(stream(s).idle, ((Event *)e)->reached))
CALL(cuEventQuery, (CUevent e), return ready(((Event *)e)->reached))
CALL(cuStreamQuery, (CUstream s), return ready(stream(s).idle))
CALL(cuEventSynchronize, (CUevent e), wait_for(((Event *)e)->reached))
CALL(cuStreamSynchronize, (CUstream s), wait_for(stream(s).idle))
CALL(cuEventElapsedTime, (float *ms, CUevent, CUevent), *ms = 0.01f)
CALL(cuLaunchHostFunc, (CUstream s, CUhostFn function, void *data), stream(s).after_callback = true; call_back(s, function, data))
CALL(cuStreamIsCapturing, (CUstream s, CUstreamCaptureStatus *status), *status = capturing(s) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE)
CALL(cuStreamBeginCapture, (CUstream s, CUstreamCaptureMode), ((Stream *)s)->capture = new Graph)
CALL(cuStreamBeginCaptureToGraph, (CUstream s, CUgraph g, const CUgraphNode *, const CUgraphEdgeData *, size_t, CUstreamCaptureMode), ((Stream *)s)->capture = (Graph *)g)
CALL(cuStreamEndCapture, (CUstream s, CUgraph *g), *g = (CUgraph)capturing(s); ((Stream *)s)->capture = nullptr)

// Modules and launches
CALL(cuModuleLoadData, (CUmodule *m, const void *image), *m = (CUmodule)load(image))
CALL(cuModuleLoadFatBinary, (CUmodule *m, const void *image), *m = (CUmodule)load(image))
CALL(cuModuleLoadDataEx, (CUmodule *m, const void *image, unsigned, CUjit_option *, void **), *m = (CUmodule)load(image))
CALL(cuModuleGetFunction, (CUfunction *f, CUmodule, const char *name), *f = (CUfunction) new Function{name})
CALL(cuModuleGetGlobal, (CUdeviceptr *p, size_t *n, CUmodule m, const char *name), auto &symbols = ((Module *)m)->symbols;
     if (!symbols.count(name)) return CUDA_ERROR_NOT_FOUND; if (n) *n = symbols[name]; if (p) *p = (CUdeviceptr)reserve(symbols[name] + 1, PROT_NONE, 4096))
CALL(cuFuncGetAttribute, (int *v, CUfunction_attribute a, CUfunction), *v = a == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : a == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0)
CALL(cuFuncSetAttribute, (CUfunction f, CUfunction_attribute a, int v), if (a != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
     if (v > FACT(SHARED_BYTES)) return CUDA_ERROR_INVALID_VALUE; ((Function *)f)->shared_limit = v)
CALL(cuOccupancyMaxActiveBlocksPerMultiprocessor, (int *n, CUfunction, int, size_t), *n = 2)
CALL(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, (int *n, CUfunction, int, size_t, unsigned), *n = 2)
CALL(cuLaunchKernel, (CUfunction f, unsigned x, unsigned y, unsigned z, unsigned a, unsigned b, unsigned c, unsigned shared, CUstream s, void **, void **),
     issue(s); return check(f, x, y, z, a * b * c, shared))
CALL(cuLaunchKernelEx, (const CUlaunchConfig *c, CUfunction f, void **, void **),
     issue(c->hStream); return check(f, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX * c->blockDimY * c->blockDimZ, c->sharedMemBytes))

// Graphs
CALL(cuGraphCreate, (CUgraph *g, unsigned), *g = (CUgraph) new Graph)
CALL(cuGraphAddKernelNode, (CUgraphNode *n, CUgraph g, const CUgraphNode *, size_t, const CUDA_KERNEL_NODE_PARAMS *p), *n = (CUgraphNode)node(g, 1); return check(p))
CALL(cuGraphAddChildGraphNode, (CUgraphNode *n, CUgraph g, const CUgraphNode *, size_t, CUgraph child), *n = (CUgraphNode)node(g, ((Graph *)child)->kernels()))
CALL(cuGraphAddEmptyNode, (CUgraphNode *n, CUgraph g, const CUgraphNode *, size_t), *n = (CUgraphNode)node(g, 0))
CALL(cuGraphAddMemcpyNode, (CUgraphNode *n, CUgraph g, const CUgraphNode *, size_t, const CUDA_MEMCPY3D *, CUcontext), *n = (CUgraphNode)node(g, 0))
CALL(cuGraphAddMemsetNode, (CUgraphNode *n, CUgraph g, const CUgraphNode *, size_t, const CUDA_MEMSET_NODE_PARAMS *, CUcontext), *n = (CUgraphNode)node(g, 0))
CALL(cuGraphAddNode, (CUgraphNode *n, CUgraph g, const CUgraphNode *, const CUgraphEdgeData *, size_t, CUgraphNodeParams *p),
     *n = (CUgraphNode)node(g, p->type == CU_GRAPH_NODE_TYPE_GRAPH ? ((Graph *)p->graph.graph)->kernels() : p->type == CU_GRAPH_NODE_TYPE_KERNEL))
CALL(cuGraphGetNodes, (CUgraph g, CUgraphNode *out, size_t *n), auto &nodes = ((Graph *)g)->nodes;
     for (size_t i = 0; out && i < *n && i < nodes.size(); i++) out[i] = (CUgraphNode)nodes[i]; *n = nodes.size())
CALL(cuGraphGetRootNodes, (CUgraph g, CUgraphNode *out, size_t *n), auto &nodes = ((Graph *)g)->nodes; *n = !nodes.empty(); if (out && *n) *out = (CUgraphNode)nodes[0])
CALL(cuGraphNodeGetType, (CUgraphNode, CUgraphNodeType *type), *type = CU_GRAPH_NODE_TYPE_KERNEL)
CALL(cuGraphInstantiate, (CUgraphExec *e, CUgraph g, unsigned long long), *e = (CUgraphExec)g;
     if (!take(((Graph *)g)->kernels() * kGraphKernelBytes)) return CUDA_ERROR_OUT_OF_MEMORY)
CALL(cuGraphExecDestroy, (CUgraphExec e), take(-((Graph *)e)->kernels() * kGraphKernelBytes))
CALL(cuGraphLaunch, (CUgraphExec e, CUstream s), count("graph kernels", ((Graph *)e)->kernels());
     stream(s).idle = std::max(stream(s).idle, Clock::now()) + std::chrono::microseconds(FACT(BUSY_US)))
CALL(cuDeviceGetGraphMemAttribute, (CUdevice, CUgraphMem_attribute, void *v), *(uint64_t *)v = 0)

// The libraries that XLA opens beside the driver
LIBRARY(cudaRuntimeGetVersion, (int *v), *v = 13000)
LIBRARY(cudaDriverGetVersion, (int *v), *v = FACT(CUDA))
LIBRARY(cudaGetDeviceCount, (int *n), *n = FACT(COUNT))
// CUB, whose sort XLA uses for many long rows, asks these. Attributes have the same numbers in both interfaces.
LIBRARY(cudaGetDevice, (int *d), *d = device())
LIBRARY(cudaDeviceGetAttribute, (int *v, int a, int d), cuDeviceGetAttribute(v, (CUdevice_attribute)a, d))
struct FuncAttributes { size_t bytes[3]; int threads, registers, ptx, binary; };
LIBRARY(cudaFuncGetAttributes, (FuncAttributes *a, const void *), *a = {{}, 1024, 32, (int)FACT(CAPABILITY), (int)FACT(CAPABILITY)})
LIBRARY(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, (int *n), *n = 2)
LIBRARY(cudaGetFuncBySymbol, (CUfunction *f, const void *), *f = (CUfunction) new Function{"built in"})
LIBRARY(cudaLaunchKernel, (const void *, uint64_t, unsigned, uint64_t, unsigned, void **, size_t, CUstream s), issue(s))
LIBRARY(cublasCreate_v2, (void **h), *h = handle())
LIBRARY(cublasSetStream_v2, (void *h, CUstream s), *(CUstream *)h = s)
LIBRARY(cublasGetStream_v2, (void *h, CUstream *s), *s = *(CUstream *)h)
LIBRARY(cublasGetProperty, (int kind, int *v), *v = kind ? 1 : 13)
LIBRARY(cublasGetVersion_v2, (void *, int *v), *v = 130100)
LIBRARY(cublasGemmEx, (void *h), issue(*(CUstream *)h))
LIBRARY(cublasSgemm_v2, (void *h), issue(*(CUstream *)h))
LIBRARY(cublasGemmStridedBatchedEx, (void *h), issue(*(CUstream *)h))
LIBRARY(cublasLtCreate, (void **h), *h = handle())
LIBRARY(cublasLtMatmulDescCreate, (void **h), *h = handle())
LIBRARY(cublasLtMatrixLayoutCreate, (void **h), *h = handle())
LIBRARY(cublasLtMatmulPreferenceCreate, (void **h), *h = handle())
LIBRARY(cublasLtMatmulAlgoGetHeuristic, (void *, void *, void *, void *, void *, void *, void *, int, void *found, int *n), memset(found, 0, 96); *n = 1)
LIBRARY(cublasLtMatmul, (void *, void *, void *, void *, void *, void *, void *, void *, void *, void *, void *, void *, void *, void *, size_t, CUstream s), issue(s))
size_t cudnnGetVersion() { return 99900; }
LIBRARY(cudnnGetProperty, (int kind, int *v), *v = kind == 0 ? 9 : kind == 1 ? 99 : 0)
LIBRARY(cudnnCreate, (void **h), *h = handle())
LIBRARY(ncclGetVersion, (int *v), *v = 22800)
struct NcclId { char bytes[128]; };
LIBRARY(ncclGetUniqueId, (NcclId *id), *id = {{1}})
LIBRARY(ncclCommInitRankConfig, (int **comm, int ranks, NcclId, int rank, void *), *comm = new int[2]{ranks, rank}; if (!take(kCommunicatorBytes)) return 1)
LIBRARY(ncclCommCount, (int *comm, int *n), *n = comm[0])
LIBRARY(ncclCommUserRank, (int *comm, int *rank), *rank = comm[1])
LIBRARY(ncclCommGetAsyncError, (void *, int *error), *error = 0)
LIBRARY(ncclMemAlloc, (void **p, size_t n), *p = reserve(n))
LIBRARY(ncclAllReduce, (void *, void *, size_t, int, int, void *, CUstream s), issue(s))
LIBRARY(ncclAllGather, (void *, void *, size_t, int, void *, CUstream s), issue(s))
LIBRARY(nvmlSystemGetDriverVersion, (char *text, unsigned n), snprintf(text, n, "580.95.05"))
// XLA chooses how to all-reduce by whether a card has NVLink.
struct NvmlField { unsigned id, scope; int64_t times[2]; int type, status; uint64_t value; };
const unsigned kLinkCountField = 91, kUnsignedType = 1;
LIBRARY(nvmlDeviceGetFieldValues, (void *, int n, NvmlField *fields), for (auto *f = fields; f < fields + n; f++)
        *f = {f->id, f->scope, {}, kUnsignedType, 0, f->id == kLinkCountField ? (uint64_t)FACT(NVLINKS) : 0})
LIBRARY(nvmlDeviceGetNvLinkState, (void *, unsigned link, int *active), *active = link < FACT(NVLINKS))
LIBRARY(nvmlDeviceGetNvLinkCapability, (void *, unsigned, int, unsigned *has), *has = 1)
const char *nvmlErrorString(int) { return "refused by the null driver"; }
const char *cudaGetErrorString(int) { return "refused by the null driver"; }
}
