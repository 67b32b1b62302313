// Gloo installs headers that include this one, but not this one. They need only the sizes of its
// types, each of which is one smart pointer; the library alone makes and uses them.

#pragma once

#include <memory>

namespace gloo {

template <typename T>
class NonOwningPtr;

template <typename T>
class ShareableNonOwningPtr {
  std::shared_ptr<T> pointer_;
};

template <typename T>
class WeakNonOwningPtr {
 public:
  WeakNonOwningPtr() = default;
  explicit WeakNonOwningPtr(const ShareableNonOwningPtr<T>&);

 private:
  std::weak_ptr<T> pointer_;
};

}  // namespace gloo
