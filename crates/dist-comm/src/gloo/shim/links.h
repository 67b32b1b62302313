// Gloo's TCP transport, changed in three ways. Its waits ask the caller whether to go on, instead
// of lasting to their timeout. Its failures tell which rank they concern. And an error on its
// background thread breaks one connection, instead of ending the process.

#pragma once

#include <gloo/transport/tcp/context.h>
#include <gloo/transport/tcp/pair.h>
#include <gloo/transport/tcp/unbound_buffer.h>

#include <optional>

namespace shim {

namespace tcp = gloo::transport::tcp;

// What Rust lends for one call. It mirrors `Caller` in ffi.rs.
struct Caller {
  void* state;
  bool (*keeps_waiting)(void* state, int peer, bool is_new_wait);
  void (*fold)(void* state, void* left, const void* right, size_t bytes);
  int broken_peer;
  char message[512];
};

// Waits for `is_done`, and calls `check` without the lock at every tick.
template <typename Done, typename Check>
void await(std::condition_variable& changed, std::unique_lock<std::mutex>& lock, Done is_done,
           Check check) {
  constexpr std::chrono::milliseconds TICK{25};
  for (bool is_new_wait = true; !changed.wait_for(lock, TICK, is_done); is_new_wait = false) {
    lock.unlock();
    check(is_new_wait);
    lock.lock();
  }
}

// A connection that catches what Gloo throws on its background thread, as it does if the peer dies
// between asking for data and being sent it. The arguments of `handleEvents` differ by version.
template <typename HandleEvents>
class Catching;

template <typename... Arguments>
class Catching<void (tcp::Pair::*)(Arguments...)> : public tcp::Pair {
 public:
  using tcp::Pair::Pair;

  void handleEvents(Arguments... arguments) override {
    try {
      if (!thrown_) return tcp::Pair::handleEvents(arguments...);
    } catch (const std::exception& error) {
      thrown_ = error.what();
    }
    // Whoever holds the lock may be waiting for this thread. The event will come again.
    std::unique_lock lock(m_, std::try_to_lock);
    if (lock && !ex_) signalException(*thrown_);
  }

 private:
  std::optional<std::string> thrown_;
};

using CatchingPair = Catching<decltype(&tcp::Pair::handleEvents)>;

// One group's connections.
class Links final : public tcp::Context {
 public:
  using tcp::Context::Context;

  Caller* caller = nullptr;

  std::unique_ptr<gloo::transport::Pair>& createPair(int peer) override {
    return pairs_[peer] = std::make_unique<Link>(this, peer);
  }

  std::unique_ptr<gloo::transport::UnboundBuffer> createUnboundBuffer(void* at,
                                                                      size_t bytes) override {
    return std::make_unique<Buffer>(this, at, bytes);
  }

  // A rank that has finished closes its links too, so one that closed with work left comes first.
  int broken_peer() {
    int peer = find([](Link& link) { return link.is_closed() && link.is_busy(); });
    return peer >= 0 ? peer : find([](Link& link) { return link.is_closed(); });
  }

  void close() {
    find([](Link& link) { return link.close_gently(), false; });
  }

 private:
  class Link final : public CatchingPair {
   public:
    Link(Links* links, int peer)
        : CatchingPair(links, links->device_.get(), peer, links->getTimeout()), links_(links) {}

    ~Link() override { close_gently(); }

    // Gloo's own close resets the connection, which loses what the peer has yet to read.
    void close_gently() {
      std::lock_guard lock(m_);
      if (state_ != CLOSED) changeState(CLOSED);
    }

    bool is_closed() {
      std::lock_guard lock(m_);
      return state_ == CLOSED;
    }

    bool is_busy() {
      std::lock_guard lock(m_);
      return !localPendingSend_.empty() || !localPendingRecv_.empty() || !tx_.empty() || rx_.nread;
    }

   private:
    void waitUntilConnected(std::unique_lock<std::mutex>& lock, bool has_timeout) override {
      await(
          cv_, lock, [&] { return ex_ || state_ >= CONNECTED; },
          [&](bool is_new_wait) { links_->ask_caller(rank_, is_new_wait); });
      tcp::Pair::waitUntilConnected(lock, has_timeout);
    }

    Links* const links_;
  };

  class Buffer final : public tcp::UnboundBuffer {
   public:
    Buffer(Links* links, void* at, size_t bytes)
        : tcp::UnboundBuffer(links->shared_from_this(), at, bytes), links_(links) {}

    bool waitRecv(int* peer, std::chrono::milliseconds timeout) override {
      await_one(recvCv_, recvCompletions_);
      return tcp::UnboundBuffer::waitRecv(peer, timeout);
    }

    bool waitSend(int* peer, std::chrono::milliseconds timeout) override {
      await_one(sendCv_, sendCompletions_);
      return tcp::UnboundBuffer::waitSend(peer, timeout);
    }

   private:
    void await_one(std::condition_variable& changed, const int& completions) {
      std::unique_lock lock(m_);
      await(
          changed, lock, [&] { return completions > 0 || ex_; },
          [&](bool is_new_wait) { links_->check(is_new_wait); });
    }

    Links* const links_;
  };

  template <typename Test>
  int find(Test test) {
    for (size_t peer = 0; peer < pairs_.size(); peer++) {
      if (pairs_[peer] && test(static_cast<Link&>(*pairs_[peer]))) return peer;
    }
    return -1;
  }

  void check(bool is_new_wait) {
    // Gloo does not wake a transfer whose connection breaks halfway through it.
    if (find([](Link& link) { return link.is_closed() && link.is_busy(); }) >= 0) {
      throw gloo::IoException("the connection closed in the middle of a transfer");
    }
    int busy = find([](Link& link) { return link.is_busy(); });
    ask_caller(busy >= 0 ? busy : (rank + 1) % size, is_new_wait);
  }

  void ask_caller(int peer, bool is_new_wait) {
    if (!caller->keeps_waiting(caller->state, peer, is_new_wait)) throw gloo::Exception("given up");
  }
};

}  // namespace shim
