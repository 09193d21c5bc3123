// A libcuda with three functions, which launches the host's build. With it, the calls that go
// through cuda.bindings run without a GPU.

#include <string.h>

#include "host.cpp"

constexpr int INVALID_VALUE = 1, INVALID_IMAGE = 200, NOT_FOUND = 500;
static char module, function;

static int load_module(void** loaded, const char* image) {
  *loaded = &module;
  return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : 0;
}

static int get_function(void** found, void* from, const char* name) {
  *found = &function;
  return from == &module && !strcmp(name, "run_programs") ? 0 : NOT_FOUND;
}

static int launch_kernel(void* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                         unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                         void* stream, void** arguments, void** extra) {
  bool is_flat = grid_y * grid_z * block_y * block_z == 1;
  if (kernel != &function || !is_flat || shared_bytes || extra) return INVALID_VALUE;
  if (stream != (void*)STREAM) return INVALID_VALUE;
  launch(arguments[0], grid_x, block_x);
  return 0;
}

extern "C" int cuGetProcAddress_v2(const char* name, void** address, int, unsigned long, void*) {
  *address = nullptr;
  if (!strcmp(name, "cuModuleLoadData")) *address = (void*)load_module;
  if (!strcmp(name, "cuModuleGetFunction")) *address = (void*)get_function;
  if (!strcmp(name, "cuLaunchKernel")) *address = (void*)launch_kernel;
  return 0;
}
