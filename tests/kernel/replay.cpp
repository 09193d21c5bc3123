// A program for the sanitizers. It reads batches that `host.recording` wrote from standard input,
// runs their launches, and writes each output. Every buffer is an allocation of its exact size.

#include <stdint.h>
#include <stdio.h>

#include <map>

#include "host.cpp"

using Buffers = std::map<uint64_t, std::vector<char>>;  // by the address that Python had

static uint64_t read_number() {
  uint64_t number = 0;
  return fread(&number, sizeof number, 1, stdin) ? number : 0;
}

template <typename T>
static void relocate(T*& pointer, Buffers& buffers) {
  if (!pointer) return;
  auto& [address, bytes] = *--buffers.upper_bound((uint64_t)pointer);
  pointer = (T*)(bytes.data() + ((uint64_t)pointer - address));
}

int main() {
  while (uint64_t buffer_count = read_number()) {
    Buffers buffers;
    while (buffer_count--) {
      std::vector<char>& bytes = buffers[read_number()];
      bytes.resize(read_number());
      if (!fread(bytes.data(), bytes.size(), 1, stdin)) return 2;
    }
    for (uint64_t launches = read_number(); launches > 0; launches--) {
      int blocks = read_number();
      first::Launch argument;
      if (!fread(&argument, sizeof argument, 1, stdin)) return 2;
      for (auto* images : {&argument.source, &argument.target, &argument.original, &argument.blend}) {
        relocate(images->data, buffers);
      }
      relocate(argument.programs, buffers);
      relocate(argument.noise, buffers);
      relocate(argument.source_histograms, buffers);
      relocate(argument.target_histograms, buffers);
      launch(&argument, blocks, 5);
    }
    std::vector<char>& output = buffers[read_number()];
    fwrite(output.data(), output.size(), 1, stdout);
  }
}
