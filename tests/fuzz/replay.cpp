// Gives a target the files that are named, where there is no libFuzzer to do so.
#include <cstdint>
#include <fstream>
#include <iterator>
#include <span>
#include <vector>

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

int main(int count, char** arguments) {
  for (const char* path : std::span(arguments, count).subspan(1)) {
    std::ifstream file(path, std::ios::binary);
    if (!file) return 2;
    const std::vector<uint8_t> input(std::istreambuf_iterator<char>(file), {});
    LLVMFuzzerTestOneInput(input.data(), input.size());
  }
}
