// A checkpoint with the input as its header, and then a few bytes of tensors.
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "base/wire.h"
#include "elastic/checkpoint.h"
#include "fuzz.h"

using namespace ddpffi;

void fuzz(std::string_view input) {
  constexpr size_t kDataSize = 256;
  const std::string path = std::filesystem::temp_directory_path() / concat("fuzz-", getpid());
  std::ofstream(path) << encode(std::string(input)) << std::string(kDataSize, 'x');
  std::optional<SafetensorsFile> file;
  if (is_accepted([&] { file.emplace(path); })) {
    // Whatever a header that is accepted describes must lie in the file, so nothing here may throw.
    for (const EntryForm& form : file->entries()) {
      if (form.tensor().size_in_bytes() > kDataSize) abort();
      std::string bytes(form.tensor().size_in_bytes(), '\0');
      file->read(form.name, plain_tensor(bytes.data(), form.dtype, form.shape));
      if (bytes != std::string(bytes.size(), 'x')) abort();
    }
    is_accepted([&] { Checkpoint(path).read_by_rank(2); });
  }
  unlink(path.c_str());
}
