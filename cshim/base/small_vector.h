// A vector whose first few items need no allocation, which would be much of a small call's time.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <memory>
#include <utility>

namespace ddpffi {

template <class T, size_t kInline>
class SmallVector {
 public:
  // Not defaulted, or value-initialising one would zero its storage.
  SmallVector() {}
  explicit SmallVector(size_t count, const T& value = T()) {
    while (size_ < count) push_back(value);
  }
  SmallVector(std::initializer_list<T> items) { assign(items.begin(), items.end()); }
  SmallVector(const SmallVector& other) { assign(other.begin(), other.end()); }
  SmallVector(SmallVector&& other) noexcept { take(other); }
  SmallVector& operator=(SmallVector other) noexcept {
    release();
    take(other);
    return *this;
  }
  ~SmallVector() { release(); }

  T* data() { return items_; }
  const T* data() const { return items_; }
  T* begin() { return items_; }
  const T* begin() const { return items_; }
  T* end() { return items_ + size_; }
  const T* end() const { return items_ + size_; }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T& operator[](size_t index) { return items_[index]; }
  const T& operator[](size_t index) const { return items_[index]; }
  T& back() { return items_[size_ - 1]; }

  // The arguments must not be items of this vector.
  template <class... Arguments>
  T& emplace_back(Arguments&&... arguments) {
    if (size_ == capacity_) grow();
    std::construct_at(end(), std::forward<Arguments>(arguments)...);
    return items_[size_++];
  }
  void push_back(const T& item) { emplace_back(item); }
  void push_back(T&& item) { emplace_back(std::move(item)); }
  void pop_back() { std::destroy_at(items_ + --size_); }
  template <class Iterator>
  void assign(Iterator first, Iterator last) {
    while (!empty()) pop_back();
    for (; first != last; ++first) emplace_back(*first);
  }

  bool operator==(const SmallVector& other) const { return std::ranges::equal(*this, other); }
  bool operator<(const SmallVector& other) const {
    return std::ranges::lexicographical_compare(*this, other);
  }

 private:
  T* inline_items() { return reinterpret_cast<T*>(storage_); }

  void release() {
    while (!empty()) pop_back();
    if (capacity_ > kInline) std::allocator<T>().deallocate(items_, capacity_);
    items_ = inline_items();
    capacity_ = kInline;
  }

  // This vector must be empty, and have nothing allocated.
  void take(SmallVector& other) {
    if (other.capacity_ == kInline) {
      for (T& item : other) std::construct_at(items_ + size_++, std::move(item));
      return;
    }
    items_ = std::exchange(other.items_, other.inline_items());
    size_ = std::exchange(other.size_, 0);
    capacity_ = std::exchange(other.capacity_, kInline);
  }

  [[gnu::noinline]] void grow() {
    const size_t size = size_;
    T* larger = std::allocator<T>().allocate(2 * size);
    std::uninitialized_move(begin(), end(), larger);
    release();
    items_ = larger;
    size_ = size;
    capacity_ = 2 * size;
  }

  T* items_ = inline_items();
  size_t size_ = 0;
  size_t capacity_ = kInline;
  alignas(T) std::byte storage_[kInline * sizeof(T)];
};

}  // namespace ddpffi
