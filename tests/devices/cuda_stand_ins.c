// Enough of CUDA for its provider to load and run: one GPU whose memory is the host's, and kernels that do
// nothing. test_cuda.py adds an empty function for each further name that the provider asks for.
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NO_MEMORY = 2, NO_SUCH_DEVICE = 101, TO_DEVICE = 1 };

long uploaded_bytes;

int cudaGetDeviceCount(int *count) { *count = 1; return OK; }
int cudaGetDevice(int *number) { *number = 0; return OK; }
int cudaSetDevice(int number) { return number ? NO_SUCH_DEVICE : OK; }
int cudaMemGetInfo(size_t *free, size_t *total) { *free = *total = 1ul << 33; return OK; }
int cudaDeviceGetAttribute(int *value) { *value = 8; return OK; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = 0; return OK; }
const char *cudaGetErrorString(void) { return "a stand-in's error"; }
const char *cudaGetErrorName(void) { return "a stand-in's error"; }
size_t cudnnGetVersion(void) { return 99999; }
int __cudaPushCallConfiguration(void) { return 1; }  // The launch is then skipped.

// Every limit is 1024, but for the warp's size and the compute capability, whose places are fixed.
int cudaGetDeviceProperties(int *fields) {
  for (int at = 0; at < 240; at++) fields[at] = at < 72 ? 0 : 1024;
  fields[77] = 32, fields[90] = 8, fields[91] = 0;
  return OK;
}
int cudaGetDeviceProperties_v2(int *fields) { return cudaGetDeviceProperties(fields); }

int cudaMalloc(void **memory, size_t size) {
  if (size > 1ul << 33 || posix_memalign(memory, 256, size + 1)) return NO_MEMORY;
  memset(*memory, 0, size);
  return OK;
}
int cudaMallocHost(void **memory, size_t size) { return cudaMalloc(memory, size); }
int cudaHostAlloc(void **memory, size_t size) { return cudaMalloc(memory, size); }

int cudaMemcpy(void *to, const void *from, size_t size, int direction) {
  if (direction == TO_DEVICE) uploaded_bytes += size;
  memmove(to, from, size);
  return OK;
}
int cudaMemcpyAsync(void *to, const void *from, size_t size, int direction) {
  return cudaMemcpy(to, from, size, direction);
}

int cudnnGetReductionWorkspaceSize(void *a, void *b, void *c, void *d, size_t *size) { *size = 8; return OK; }
int cudnnGetReductionIndicesSize(void *a, void *b, void *c, void *d, size_t *size) { *size = 8; return OK; }
