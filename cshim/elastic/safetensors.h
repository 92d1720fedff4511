// Files in the safetensors format: the length of a JSON header, that header, and the tensors'
// bytes.
#pragma once

#include "base/fd.h"
#include "elastic/state.h"

namespace ddpffi {

using Metadata = std::map<std::string, std::string>;

// A dtype that the format lacks is stored as bytes, with a last dimension for each element's. The
// metadata then has its DdpDtype under "dtype of NAME".
void write_safetensors(const Fd& file, const std::string& path, const JobState& state,
                       Metadata metadata);

class SafetensorsFile {
 public:
  // Throws DDP_ERROR_INVALID_ARGUMENT if the file is malformed or cut short.
  explicit SafetensorsFile(std::string path);

  const Metadata& metadata() const { return metadata_; }
  const std::vector<EntryForm>& entries() const { return entries_; }
  // `target` must have the entry's form.
  void read(const std::string& name, const Tensor& target) const;

 private:
  void parse_header(std::string_view header, int64_t data_start, int64_t file_size);
  void read_at(int64_t offset, std::span<std::byte> bytes) const;

  std::string path_;
  Fd file_;
  Metadata metadata_;
  std::vector<EntryForm> entries_;
  std::map<std::string, int64_t> offsets_;
};

}  // namespace ddpffi
