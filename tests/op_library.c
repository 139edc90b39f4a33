/* One operator, ortlab.test::Cube. Each macro makes a library that is bad in one way. */
#include <signal.h>
#include <stdlib.h>

#include "onnxruntime_c_api.h"

#ifndef DOMAIN
#define DOMAIN "ortlab.test"
#endif
#ifndef API
#define API ORT_API_VERSION
#endif
#ifndef OP_API
#define OP_API ORT_API_VERSION
#endif
#ifndef ENTRY
#define ENTRY RegisterCustomOps
#endif

#ifdef CRASH
__attribute__((constructor)) static void crash(void) { raise(SIGSEGV); }
#endif

static const OrtApi* api;

static void must(OrtStatus* status) {
  if (status) abort();
}

static void compute(void* kernel, OrtKernelContext* context) {
  const OrtValue* input;
  OrtValue* output;
  OrtTensorTypeAndShapeInfo* info;
  int64_t shape[8];
  size_t rank, count;
  float *x, *y;
  must(api->KernelContext_GetInput(context, 0, &input));
  must(api->GetTensorTypeAndShape(input, &info));
  must(api->GetDimensionsCount(info, &rank));
  must(api->GetDimensions(info, shape, 8));
  must(api->GetTensorShapeElementCount(info, &count));
  api->ReleaseTensorTypeAndShapeInfo(info);
  must(api->KernelContext_GetOutput(context, 0, shape, rank, &output));
  must(api->GetTensorMutableData((OrtValue*)input, (void**)&x));
  must(api->GetTensorMutableData(output, (void**)&y));
  for (size_t i = 0; i < count; i++) y[i] = x[i] * x[i] * x[i];
}

static void* create(const OrtCustomOp* op, const OrtApi* given, const OrtKernelInfo* info) { return &api; }
static void destroy(void* kernel) {}
static const char* name(const OrtCustomOp* op) { return "Cube"; }
static const char* provider(const OrtCustomOp* op) { return NULL; }
static size_t one(const OrtCustomOp* op) { return 1; }
static ONNXTensorElementDataType floats(const OrtCustomOp* op, size_t i) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT; }
static OrtCustomOpInputOutputCharacteristic required(const OrtCustomOp* op, size_t i) { return INPUT_OUTPUT_REQUIRED; }
static OrtMemType memory(const OrtCustomOp* op, size_t i) { return OrtMemTypeDefault; }

static struct { OrtCustomOp op; void* newer_fields[32]; } cube = {{
    .version = OP_API, .CreateKernel = create, .KernelCompute = compute, .KernelDestroy = destroy,
    .GetName = name, .GetExecutionProviderType = provider, .GetInputMemoryType = memory,
    .GetInputTypeCount = one, .GetInputType = floats, .GetInputCharacteristic = required,
    .GetOutputTypeCount = one, .GetOutputType = floats, .GetOutputCharacteristic = required,
}};

OrtStatus* ENTRY(OrtSessionOptions* options, const OrtApiBase* base) {
  OrtCustomOpDomain* domain;
  api = base->GetApi(API);
  must(api->CreateCustomOpDomain(DOMAIN, &domain));
  must(api->CustomOpDomain_Add(domain, &cube.op));
  return api->AddCustomOpDomain(options, domain);
}
