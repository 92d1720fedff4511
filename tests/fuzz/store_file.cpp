// A file store that finds the input in its file, after the first record's key.
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "fuzz.h"
#include "store/store.h"
#include "store/wire.h"

using namespace ddpffi;

void fuzz(std::string_view input) {
  const std::string path = std::filesystem::temp_directory_path() / concat("fuzz-", getpid());
  const int64_t world_size = take_byte(input) % 3;
  std::string start;
  wire::put_sized<uint32_t>(start, "refcount/");
  std::ofstream(path) << start << input;
  is_accepted([&] {
    const auto store = open_file_store(path, world_size, Millis(1000));
    store->num_keys();
    is_accepted([&] { store->add("a", 1); });
    store->delete_key("b");
    store->set("c", "written");
    // Whatever came before, a second store must see what the first has written.
    if (open_file_store(path, world_size, Millis(1000))->try_get("c") != "written") abort();
  });
  unlink(path.c_str());
  unlink((path + ".lock").c_str());
}
