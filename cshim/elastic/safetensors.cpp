#include "elastic/safetensors.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <charconv>

#include "base/waiting.h"
#include "base/wire.h"
#include "monitor/json.h"
#include "store/backend.h"
#include "tensor/layout.h"

namespace ddpffi {
namespace {

using NamedDtype = std::pair<Dtype, std::string_view>;
constexpr std::array<NamedDtype, 14> kStoredDtypes{{{DDP_BOOL, "BOOL"},
                                                    {DDP_UINT8, "U8"},
                                                    {DDP_UINT16, "U16"},
                                                    {DDP_UINT32, "U32"},
                                                    {DDP_UINT64, "U64"},
                                                    {DDP_INT8, "I8"},
                                                    {DDP_INT16, "I16"},
                                                    {DDP_INT32, "I32"},
                                                    {DDP_INT64, "I64"},
                                                    {DDP_FLOAT16, "F16"},
                                                    {DDP_BFLOAT16, "BF16"},
                                                    {DDP_FLOAT32, "F32"},
                                                    {DDP_FLOAT64, "F64"},
                                                    {DDP_COMPLEX64, "C64"}}};
constexpr const char* kMetadataKey = "__metadata__";
constexpr const char* kDtypePrefix = "dtype of ";

bool is_plain_memory(const Tensor& tensor) { return !tensor.gpu() && is_dense(tensor); }

void write_fully(const Fd& file, const std::string& path, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    poll_interrupt();
    const ssize_t written = write(file.get(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_errno("write " + path);
    bytes = bytes.subspan(std::max<ssize_t>(written, 0));
  }
}

// Reads the part of JSON that a header uses: objects, strings, and lists of whole numbers.
class HeaderReader {
 public:
  explicit HeaderReader(std::string_view text) : rest_(text) {}

  // `read_value` is called with each key, and must read that key's value.
  void object(const std::function<void(const std::string&)>& read_value) {
    items('{', '}', [&] {
      const std::string key = string();
      expect(':');
      read_value(key);
    });
  }

  std::vector<int64_t> numbers() {
    std::vector<int64_t> all;
    items('[', ']', [&] {
      skip_spaces();
      const char* end = std::from_chars(rest_.begin(), rest_.end(), all.emplace_back(-1)).ptr;
      require(all.back() >= 0, "its header lacks a number");
      rest_.remove_prefix(end - rest_.begin());
    });
    return all;
  }

  std::string string() {
    expect('"');
    std::string text;
    for (char next = take(1)[0]; next != '"'; next = take(1)[0]) {
      text += next == '\\' ? escaped() : next;
    }
    return text;
  }

 private:
  void items(char open, char close, const std::function<void()>& read_item) {
    expect(open);
    if (accept(close)) return;
    read_item();
    while (accept(',')) read_item();
    expect(close);
  }

  // Writers escape nothing but ASCII.
  char escaped() {
    constexpr std::string_view kLetters = "\"\\/bfnrt";
    const char letter = take(1)[0];
    if (const size_t index = kLetters.find(letter); index != std::string_view::npos) {
      return "\"\\/\b\f\n\r\t"[index];
    }
    const std::string_view digits = take(4);
    int code = -1;
    const char* end = std::from_chars(digits.begin(), digits.end(), code, 16).ptr;
    require(letter == 'u' && end == digits.end() && code >= 0 && code < 128,
            "its header has an unknown escape");
    return static_cast<char>(code);
  }

  std::string_view take(size_t size) {
    require(size <= rest_.size(), "its header ends too soon");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }
  void skip_spaces() { take(std::min(rest_.size(), rest_.find_first_not_of(" \t\r\n"))); }
  bool accept(char mark) {
    skip_spaces();
    return rest_.starts_with(mark) && !take(1).empty();
  }
  void expect(char mark) { require(accept(mark), "its header lacks a ", mark); }

  std::string_view rest_;
};

}  // namespace

void write_safetensors(const Fd& file, const std::string& path, const JobState& state,
                       Metadata metadata) {
  // With the widest elements first, every tensor is aligned, and the format allows no padding.
  std::vector<JobState::Entry> entries = state.entries();
  std::ranges::sort(entries, {}, [](const JobState::Entry& entry) {
    return std::pair(-static_cast<int64_t>(dtype_size(entry.tensor.dtype)),
                     std::string_view(entry.name));
  });
  std::string header = "{";
  int64_t offset = 0;
  for (const JobState::Entry& entry : entries) {
    require(entry.name != kMetadataKey, "no entry of the state may be called ", kMetadataKey);
    EntryForm form = entry.form();
    const auto* stored = std::ranges::find(kStoredDtypes, form.dtype, &NamedDtype::first);
    if (stored == kStoredDtypes.end()) {
      metadata[kDtypePrefix + form.name] = std::to_string(form.dtype);
      form.shape.push_back(static_cast<int64_t>(dtype_size(form.dtype)));
    }
    const int64_t start = offset;
    offset += static_cast<int64_t>(entry.tensor.size_in_bytes());
    const Json place =
        Json::object({{"dtype", stored == kStoredDtypes.end() ? "U8" : stored->second},
                      {"shape", form.shape},
                      {"data_offsets", Ranks{start, offset}}});
    header += Json(form.name).text() + ':' + place.text() + ',';
  }
  header += Json(kMetadataKey).text() + ":{";
  for (const char* comma = ""; const auto& [key, value] : metadata) {
    header += std::exchange(comma, ",") + Json(key).text() + ':' + Json(value).text();
  }
  header += "}}";
  header.resize((header.size() + 15) / 16 * 16 + 8, ' ');

  const std::string start = encode(header);
  write_fully(file, path, std::as_bytes(std::span(start)));
  for (const JobState::Entry& entry : entries) {
    const Tensor& tensor = entry.tensor;
    write_fully(file, path, bytes_of(is_plain_memory(tensor) ? tensor : dense_cpu_copy(tensor)));
  }
}

SafetensorsFile::SafetensorsFile(std::string path)
    : path_(std::move(path)), file_(open(path_.c_str(), O_RDONLY | O_CLOEXEC), "open " + path_) {
  // The limit of the format's own reader.
  constexpr int64_t kMaxHeaderSize = 100'000'000;
  try {
    const int64_t file_size = lseek(file_.get(), 0, SEEK_END);
    int64_t size = 0;
    read_at(0, std::as_writable_bytes(std::span(&size, 1)));
    require(size >= 0 && size <= std::min(kMaxHeaderSize, file_size), "it has no header");
    std::string header(size, '\0');
    read_at(sizeof size, std::as_writable_bytes(std::span(header)));
    parse_header(header, size + int64_t{sizeof size}, file_size);
  } catch (const Error& error) {
    if (error.code() != DDP_ERROR_INVALID_ARGUMENT) throw;
    fail(DDP_ERROR_INVALID_ARGUMENT, path_,
         " is damaged, or is no safetensors file: ", error.text());
  }
}

void SafetensorsFile::parse_header(std::string_view header, int64_t data_start, int64_t file_size) {
  HeaderReader in(header);
  std::vector<Ranks> ranges;
  in.object([&](const std::string& name) {
    if (name == kMetadataKey) {
      return in.object([&](const std::string& key) { metadata_[key] = in.string(); });
    }
    EntryForm form{name, DDP_UINT8, {}};
    Ranks range;
    in.object([&](const std::string& key) {
      if (key == "shape" || key == "data_offsets") {
        (key == "shape" ? form.shape : range) = in.numbers();
        return;
      }
      require(key == "dtype", "its header has the unknown key ", quote(key));
      const std::string dtype = in.string();
      const auto* stored = std::ranges::find(kStoredDtypes, dtype, &NamedDtype::second);
      require(stored != kStoredDtypes.end(), "it has the unknown dtype ", quote(dtype));
      form.dtype = stored->first;
    });
    require(range.size() == 2 && std::cmp_equal(range[1] - range[0], form.tensor().size_in_bytes()),
            "the size of ", quote(name), " does not match its shape");
    require(range[1] <= file_size - data_start, "it is cut short");
    require(offsets_.emplace(name, data_start + range[0]).second, "it has ", quote(name), " twice");
    ranges.push_back(std::move(range));
    entries_.push_back(std::move(form));
  });
  std::ranges::sort(ranges);
  for (int64_t end = 0; const Ranks& range : ranges) {
    require(std::exchange(end, range[1]) == range[0], "its tensors overlap, or have gaps");
  }
  for (EntryForm& form : entries_) {
    const auto real = metadata_.find(kDtypePrefix + form.name);
    if (real == metadata_.end()) continue;
    const auto dtype = static_cast<Dtype>(parse_integer(real->second).value_or(0));
    require_valid_dtype(dtype);
    require(form.dtype == DDP_UINT8 && !form.shape.empty() &&
                std::cmp_equal(form.shape.back(), dtype_size(dtype)),
            "the dtype of ", quote(form.name), " does not match its shape");
    form.dtype = dtype;
    form.shape.pop_back();
  }
}

void SafetensorsFile::read(const std::string& name, const Tensor& target) const {
  const bool is_direct = is_plain_memory(target);
  const Tensor dense =
      is_direct ? target : empty_like(plain_tensor(nullptr, target.dtype, target.shape));
  read_at(offsets_.at(name), {dense.data, dense.size_in_bytes()});
  if (!is_direct) copy_values(target, dense);
}

void SafetensorsFile::read_at(int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    poll_interrupt();
    const ssize_t got = pread(file_.get(), bytes.data(), bytes.size(), offset);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail_errno("read " + path_);
    require(got > 0, "it is cut short");
    bytes = bytes.subspan(got);
    offset += got;
  }
}

}  // namespace ddpffi
