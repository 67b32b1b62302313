// Gloo as C functions. Each returns whether it succeeded, and lets no exception out.

#include <gloo/allgatherv.h>
#include <gloo/allreduce.h>
#include <gloo/alltoallv.h>
#include <gloo/broadcast.h>

#include <cstdio>
#include <cstring>

#include "links.h"

namespace shim {
namespace {

// The room that Rust gives an address. It mirrors the constant in ffi.rs.
constexpr size_t ADDRESS_BYTES = 192;
// Gloo's collectives keep their kind in a slot's top byte, and none has this one.
constexpr uint64_t EXCHANGE_SLOT = uint64_t{0xff} << 56;

struct Group final : gloo::Context {
  Group(const std::shared_ptr<gloo::transport::Device>& device, int rank, int size)
      : gloo::Context(rank, size),
        links(std::make_shared<Links>(std::static_pointer_cast<tcp::Device>(device), rank, size)) {
    device_ = device;
    transportContext_ = links;
    // The caller keeps the deadlines.
    setTimeout(tcp::kLargeTimeDuration);
    links->setTimeout(tcp::kLargeTimeDuration);
  }

  const std::shared_ptr<Links> links;
  size_t address_bytes = 0;
  std::shared_ptr<Group> connecting;
};

using Handle = std::shared_ptr<Group>;

template <typename Work>
bool guarded(const Handle* group, Caller* caller, Work work) noexcept {
  try {
    if (group) (*group)->links->caller = caller;
    work();
    return true;
  } catch (const std::exception& error) {
    snprintf(caller->message, sizeof caller->message, "%s", error.what());
  } catch (...) {
    snprintf(caller->message, sizeof caller->message, "an unknown exception");
  }
  caller->broken_peer = group ? (*group)->links->broken_peer() : -1;
  return false;
}

template <typename Element>
void all_reduce(const Handle& group, Caller* caller, void* data, size_t bytes) {
  gloo::AllreduceOptions options(group);
  options.setOutput(static_cast<Element*>(data), bytes / sizeof(Element));
  options.setReduceFunction([caller](void* out, const void* left, const void* right, size_t count) {
    if (out != left) GLOO_THROW("a reduction in place must fold into its first term");
    caller->fold(caller->state, out, right, count * sizeof(Element));
  });
  gloo::allreduce(options);
}

}  // namespace

extern "C" {

// Listens for each other rank, and writes where. A subgroup shares its parent's thread and `ip`.
bool dist_gloo_open(Handle** made, Caller* caller, const Handle* parent, const char* ip, int rank,
                    int size, char* addresses) noexcept {
  return guarded(nullptr, caller, [&] {
    auto device = parent ? (*parent)->getDevice() : tcp::CreateDevice(ip);
    auto group = std::make_shared<Group>(device, rank, size);
    for (int peer = 0; peer < size; peer++) {
      if (peer == rank) continue;
      auto address = group->links->createPair(peer)->address().bytes();
      if (address.size() > ADDRESS_BYTES) GLOO_THROW("an address is too long");
      group->address_bytes = address.size();
      memcpy(addresses + peer * ADDRESS_BYTES, address.data(), address.size());
    }
    *made = new Handle(group);
  });
}

bool dist_gloo_connect(const Handle* group, Caller* caller, const char* addresses) noexcept {
  return guarded(group, caller, [&] {
    // A recent Gloo keeps a plain pointer to a connection that is being made, and calls it whenever
    // the peer turns up. So a group that gives up here owns itself, and is never freed.
    (*group)->connecting = *group;
    for (int peer = 0; peer < (*group)->size; peer++) {
      if (peer == (*group)->rank) continue;
      const char* address = addresses + peer * ADDRESS_BYTES;
      (*group)->getPair(peer)->connect({address, address + (*group)->address_bytes});
    }
    (*group)->connecting.reset();
  });
}

void dist_gloo_close(const Handle* group) noexcept { (*group)->links->close(); }

void dist_gloo_free(Handle* group) noexcept {
  dist_gloo_close(group);
  delete group;
}

bool dist_gloo_all_reduce(const Handle* group, Caller* caller, void* data, size_t bytes,
                          size_t element_bytes) noexcept {
  return guarded(group, caller, [&] {
    switch (element_bytes) {
      case 1: return all_reduce<uint8_t>(*group, caller, data, bytes);
      case 2: return all_reduce<uint16_t>(*group, caller, data, bytes);
      case 4: return all_reduce<uint32_t>(*group, caller, data, bytes);
      case 8: return all_reduce<uint64_t>(*group, caller, data, bytes);
      default: GLOO_THROW("no element has ", element_bytes, " bytes");
    }
  });
}

bool dist_gloo_broadcast(const Handle* group, Caller* caller, char* data, size_t bytes,
                         int root) noexcept {
  return guarded(group, caller, [&] {
    gloo::BroadcastOptions options(*group);
    options.setOutput(data, bytes);
    options.setRoot(root);
    gloo::broadcast(options);
  });
}

bool dist_gloo_all_gather(const Handle* group, Caller* caller, char* data,
                          const size_t* lengths) noexcept {
  return guarded(group, caller, [&] {
    gloo::AllgathervOptions options(*group);
    options.setOutput(data, {lengths, lengths + (*group)->size});
    gloo::allgatherv(options);
  });
}

bool dist_gloo_all_to_all(const Handle* group, Caller* caller, char* input, const size_t* sent,
                          char* output, const size_t* received) noexcept {
  return guarded(group, caller, [&] {
    gloo::AlltoallvOptions options(*group);
    options.setInput(input, {sent, sent + (*group)->size});
    options.setOutput(output, {received, received + (*group)->size});
    gloo::alltoallv(options);
  });
}

// Either half may be empty, and is then left out.
bool dist_gloo_exchange(const Handle* group, Caller* caller, int to, char* sent, size_t sent_bytes,
                        int from, char* received, size_t received_bytes) noexcept {
  return guarded(group, caller, [&] {
    auto out = (*group)->createUnboundBuffer(sent, sent_bytes);
    auto in = (*group)->createUnboundBuffer(received, received_bytes);
    if (received_bytes) in->recv(from, EXCHANGE_SLOT);
    if (sent_bytes) out->send(to, EXCHANGE_SLOT);
    if (received_bytes) in->waitRecv();
    if (sent_bytes) out->waitSend();
  });
}

}  // extern "C"
}  // namespace shim
