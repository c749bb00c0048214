// A driver that runs nothing. It keeps the real one's rules on contexts and captures, and its one kernel
// writes down how it was launched. The macros below choose the machine that it poses as.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifndef VERSION
#define VERSION 12040
#endif
#ifndef SM
#define SM 90
#endif
#ifndef VERSION_STATUS
#define VERSION_STATUS 0
#endif
#ifndef INIT_STATUS
#define INIT_STATUS 0
#endif
#ifndef LOAD_STATUS
#define LOAD_STATUS 0
#endif

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, CAPTURE_UNSUPPORTED = 900, RELAXED = 2 };

typedef uintptr_t Handle;
typedef struct {
  void (*destroy)(void*);
  void* data;
} Object;
typedef struct {
  int references;
  Object object;
} Graph;
typedef struct {
  uint32_t grid[3], block[3], shared_bytes;
  Handle stream;
  void* attributes;
  uint32_t attribute_count;
} Config;

static _Thread_local Handle current;
static _Thread_local unsigned capture_mode;
static Handle last_stream = 100, captured_stream;
static Graph* captured_graph;
static uint64_t capture_id;
static unsigned shared_limit = 48 << 10, loads;

static int forbidden(void) {
  if (!current) return INVALID_CONTEXT;
  return captured_stream && capture_mode != RELAXED ? CAPTURE_UNSUPPORTED : 0;
}

Handle mock_context(void) { return current; }

int cuDriverGetVersion(int* version) { return *version = VERSION, VERSION_STATUS; }
int cuInit(unsigned flags) { return INIT_STATUS; }
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char* name, int length, int device) { return strncpy(name, "Mock GPU", length), 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { return *bytes = 1 << 30, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return *value = attribute == 75 ? SM / 10 : attribute == 76 ? SM % 10 : 1, 0;
}

int cuDevicePrimaryCtxRetain(Handle* context, int device) { return *context = 10 + device, 0; }
int cuCtxGetCurrent(Handle* context) { return *context = current, 0; }
int cuCtxSetCurrent(Handle context) { return current = context, 0; }
int cuCtxSynchronize(void) { return forbidden(); }

int cuMemAlloc_v2(void** address, size_t bytes) {
  return *address = memset(malloc(bytes), 0xff, bytes), forbidden();
}
int cuMemFree_v2(void* address) { return free(address), 0; }
int cuMemHostAlloc(void** host, size_t bytes, unsigned flags) { return cuMemAlloc_v2(host, bytes); }
int cuMemHostGetDevicePointer_v2(void** address, void* host, unsigned flags) { return *address = host, 0; }
int cuMemcpyHtoD_v2(void* to, void* from, size_t bytes) { return memcpy(to, from, bytes), forbidden(); }
int cuMemcpyDtoH_v2(void* to, void* from, size_t bytes) { return memcpy(to, from, bytes), forbidden(); }
int cuMemcpyDtoD_v2(void* to, void* from, size_t bytes) { return memcpy(to, from, bytes), forbidden(); }
int cuMemsetD8Async(void* address, uint8_t value, size_t bytes, Handle stream) {
  if (!captured_stream || stream != captured_stream) memset(address, value, bytes);
  return 0;
}

int cuModuleLoadData(Handle* module, void* image) { return ++loads, LOAD_STATUS ? LOAD_STATUS : forbidden(); }
int cuModuleGetFunction(Handle* function, Handle module, char* name) { return 0; }
int cuFuncSetAttribute(Handle function, int attribute, int value) { return shared_limit = value, 0; }
int cuLaunchKernelEx(Config* config, Handle function, uint32_t*** params, void** extra) {
  if (config->shared_bytes > shared_limit) return INVALID_VALUE;
  uint32_t seen[] = {current, config->stream, config->attribute_count, loads};
  return memcpy(*params[0], seen, sizeof seen), 0;
}

int cuStreamCreate(Handle* stream, unsigned flags) { return *stream = ++last_stream, 0; }
int cuStreamSynchronize(Handle stream) { return forbidden(); }
int cuThreadExchangeStreamCaptureMode(unsigned* mode) {
  unsigned old = capture_mode;
  return capture_mode = *mode, *mode = old, 0;
}
int cuStreamBeginCapture_v2(Handle stream, unsigned mode) {
  captured_graph = calloc(1, sizeof(Graph));
  captured_graph->references = 1;
  return captured_stream = stream, ++capture_id, 0;
}
int cuStreamGetCaptureInfo_v2(Handle stream, int* status, uint64_t* id, Graph** graph, void* nodes, void* n) {
  return *status = stream == captured_stream, *id = capture_id, *graph = captured_graph, 0;
}
int cuStreamEndCapture(Handle stream, Graph** graph) {
  return captured_stream = 0, *graph = captured_graph, 0;
}
int cuUserObjectCreate(Object** object, void* data, void (*destroy)(void*), unsigned count, unsigned flags) {
  *object = malloc(sizeof(Object));
  return **object = (Object){destroy, data}, 0;
}
int cuGraphRetainUserObject(Graph* graph, Object* object, unsigned count, unsigned flags) {
  return graph->object = *object, 0;
}
int cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, uint64_t flags) {
  return ++graph->references, *executable = graph, 0;
}
int cuGraphDestroy(Graph* graph) {
  if (!--graph->references && graph->object.destroy) graph->object.destroy(graph->object.data);
  return 0;
}
int cuGraphExecDestroy(Graph* executable) { return cuGraphDestroy(executable); }
