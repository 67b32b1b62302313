// Stands in for libcuda and libnccl where there is no GPU, to test all that lies above them.
//
// Device memory is the heap, a stream is a thread, and ranks talk through named pipes. It keeps the
// traits that make the real ones hard to use: a kernel waits for ever for a dead peer, one kernel
// runs at a time, launches come from another thread, and freeing a communicator waits for them all.

#include <fcntl.h>
#include <malloc.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <deque>
#include <fstream>
#include <functional>
#include <future>
#include <map>
#include <string>
#include <thread>
#include <vector>

namespace {

using Done = std::shared_future<void>;

struct Stream {
  std::mutex mutex;
  std::condition_variable added;
  std::deque<std::packaged_task<void()>> tasks;

  Stream() {
    std::thread([this] {
      for (;;) {
        std::unique_lock lock(mutex);
        added.wait(lock, [&] { return !tasks.empty(); });
        auto task = std::move(tasks.front());
        tasks.pop_front();
        lock.unlock();
        task();
      }
    }).detach();
  }
};

Done enqueue(Stream* stream, std::function<void()> work) {
  static Stream* const legacy = new Stream;
  if (stream == reinterpret_cast<Stream*>(2)) {
    thread_local Stream* const own = new Stream;
    stream = own;
  }
  stream = stream ? stream : legacy;
  std::lock_guard lock(stream->mutex);
  stream->added.notify_one();
  return stream->tasks.emplace_back(std::move(work)).get_future();
}

int number(const char* variable, int otherwise) {
  return getenv(variable) ? atoi(getenv(variable)) : otherwise;
}

// Where launches are late, freed memory is only marked, so that a kernel that uses it can say so.
std::mutex freed_mutex;
std::map<char*, size_t> freed;

void release(char* at) {
  if (!number("DOUBLE_LAUNCH_SECONDS", 0)) return free(at);
  std::lock_guard lock(freed_mutex);
  freed[at] = malloc_usable_size(at);
}

void check_not_freed(const char* at) {
  std::lock_guard lock(freed_mutex);
  for (auto [start, bytes] : freed) {
    if (start <= at && at < start + bytes) dprintf(1, "rank says: a kernel used freed memory\n");
  }
}

// As NCCL does when it is first used, it adds the file's variables to the environment.
void read_settings() {
  std::ifstream file(getenv("NCCL_CONF_FILE") ? getenv("NCCL_CONF_FILE") : "");
  for (std::string name, value; getline(file, name, '=') && getline(file, value);) {
    setenv(name.c_str(), value.c_str(), 0);
  }
}

struct Communicator {
  int rank, size;
  std::vector<int> to, from;
  std::atomic<bool> launching{false}, aborted{false};
  std::atomic<int> kernels{0};
};

struct Flow {
  int pipe;
  bool is_send;
  char* at;
  size_t left;
};

// The calls between ncclGroupStart and ncclGroupEnd.
struct Kernel {
  Communicator* comm;
  Stream* stream;
  std::vector<Flow> flows;
  std::function<void()> finish = [] {};

  void add(Communicator* on, Stream* in, bool is_send, int peer, const char* at, size_t bytes) {
    comm = on, stream = in;
    flows.push_back({(is_send ? on->to : on->from).at(peer), is_send, const_cast<char*>(at), bytes});
  }

  void run() {
    static std::mutex gpu;
    std::lock_guard alone(gpu);
    for (auto& flow : flows) check_not_freed(flow.at);
    for (std::vector<pollfd> open; !comm->aborted; open.clear()) {
      for (auto& [pipe, is_send, at, left] : flows) {
        ssize_t moved = !left ? 0 : is_send ? write(pipe, at, left) : read(pipe, at, left);
        if (moved > 0) at += moved, left -= moved;
        if (left) open.push_back({pipe, short(is_send ? POLLOUT : POLLIN), 0});
      }
      if (open.empty()) return finish();
      poll(open.data(), open.size(), 10);
    }
  }
};

thread_local Kernel building;
thread_local void* current_context;
std::atomic<int> all_kernels{0};

struct Bf16 {
  uint16_t bits;
  Bf16(float value) {
    uint32_t wide;
    memcpy(&wide, &value, 4);
    bits = wide >> 16;
  }
  operator float() const {
    uint32_t wide = uint32_t(bits) << 16;
    float value;
    memcpy(&value, &wide, 4);
    return value;
  }
};

// In the order of ncclRedOp_t: sum, product, maximum, minimum, average.
template <typename T>
void reduce(char* out, const char* all, size_t count, int ranks, int op) {
  for (size_t index = 0; index < count; index++) {
    auto term = [&](int rank) { return reinterpret_cast<const T*>(all)[rank * count + index]; };
    T result = term(0);
    for (int rank = 1; rank < ranks; rank++) {
      T other = term(rank);
      if (op == 0 || op == 4) result = result + other;
      if (op == 1) result = result * other;
      if (op == 2 && (other > result || result != result)) result = other;
      if (op == 3 && (other < result || result != result)) result = other;
    }
    reinterpret_cast<T*>(out)[index] = op == 4 ? T(result / ranks) : result;
  }
}

// In the order of ncclDataType_t.
constexpr size_t SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
constexpr decltype(&reduce<float>) REDUCERS[] = {
    reduce<int8_t>,   reduce<uint8_t>,  reduce<int32_t>, reduce<uint32_t>, reduce<int64_t>,
    reduce<uint64_t>, reduce<_Float16>, reduce<float>,   reduce<double>,   reduce<Bf16>};

// Each rank, or only `root`, gets the terms that start at its number times `stride`.
int add_reduction(const char* in, size_t stride, char* out, size_t count, int type, int op, int root,
                  Communicator* comm, Stream* stream) {
  size_t bytes = count * SIZES[type];
  auto terms = std::make_shared<std::vector<char>>(bytes * comm->size);
  bool keeps = root < 0 || root == comm->rank;
  for (int peer = 0; peer < comm->size; peer++) {
    if (root < 0 || root == peer) building.add(comm, stream, true, peer, in + peer * stride, bytes);
    if (keeps) building.add(comm, stream, false, peer, terms->data() + peer * bytes, bytes);
  }
  if (keeps) building.finish = [=] { REDUCERS[type](out, terms->data(), count, comm->size, op); };
  return 0;
}

struct UniqueId {
  char text[128];
};

constexpr int INVALID_VALUE = 1, INVALID_USAGE = 5, IN_PROGRESS = 7, NO_DEVICE = 100, NOT_READY = 600;

}  // namespace

extern "C" {

int cuInit(unsigned) { return number("DOUBLE_GPUS", 2) ? 0 : NO_DEVICE; }
int cuGetErrorString(int, const char** text) { return *text = "the double says no", 0; }
int cuDeviceGetCount(int* count) { return *count = number("DOUBLE_GPUS", 2), 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetAttribute(int* value, int, int) { return *value = 1, 0; }
int cuDevicePrimaryCtxRetain(intptr_t* context, int device) { return *context = device + 1, 0; }
int cuDevicePrimaryCtxRelease_v2(int) { return 0; }
int cuCtxGetCurrent(void** context) { return *context = current_context, 0; }
int cuCtxSetCurrent(void* context) { return current_context = context, 0; }
int cuCtxSynchronize() { return 0; }

int cuStreamCreate(Stream** stream, unsigned) { return *stream = new Stream, 0; }
int cuStreamDestroy_v2(Stream*) { return 0; }
int cuStreamSynchronize(Stream* stream) { return enqueue(stream, [] {}).wait(), 0; }
int cuLaunchHostFunc(Stream* stream, void (*work)(void*), void* data) {
  return enqueue(stream, [=] { work(data); }), 0;
}

int cuEventCreate(Done** event, unsigned) { return *event = new Done, 0; }
int cuEventDestroy_v2(Done* event) { return delete event, 0; }
int cuEventRecord(Done* event, Stream* stream) { return *event = enqueue(stream, [] {}), 0; }
int cuEventQuery(Done* event) {
  return event->wait_for(std::chrono::seconds(0)) == std::future_status::ready ? 0 : NOT_READY;
}
int cuStreamWaitEvent(Stream* stream, Done* event, unsigned) {
  if (event->valid()) enqueue(stream, [done = *event] { done.wait(); });
  return 0;
}

int cuMemAllocAsync(void** at, size_t bytes, Stream*) { return *at = malloc(bytes), 0; }
int cuMemFreeAsync(char* at, Stream* stream) { return enqueue(stream, [=] { release(at); }), 0; }
int cuMemsetD8Async(void* at, unsigned char value, size_t bytes, Stream* stream) {
  return enqueue(stream, [=] { memset(at, value, bytes); }), 0;
}
int cuMemcpyHtoDAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
  return enqueue(stream, [to, copy = std::string(from, bytes)] { copy.copy(to, copy.size()); }), 0;
}
int cuMemcpyDtoHAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
  return enqueue(stream, [=] { memcpy(to, from, bytes); }).wait(), 0;
}

int ncclGetVersion(int* version) { return *version = number("DOUBLE_VERSION", 23007), 0; }
const char* ncclGetErrorString(int) { return "invalid usage"; }
const char* ncclGetLastError(void*) { return "the double says no"; }

int ncclGetUniqueId(UniqueId* id) {
  static std::atomic<int> made{0};
  read_settings();
  return snprintf(id->text, sizeof id->text, "%d-%d", getpid(), made++), 0;
}

int ncclCommInitRankConfig(Communicator** made, int size, UniqueId id, int rank, const int* config) {
  read_settings();
  bool is_blocking = config[4];
  if (is_blocking || !current_context || number("DOUBLE_REFUSES", -1) == rank) return INVALID_USAGE;
  auto open_pipe = [&](int from, int to) {
    auto path = std::string(getenv("DOUBLE_FOLDER")) + "/" + id.text + "-" + std::to_string(from) +
                "-" + std::to_string(to);
    mkfifo(path.c_str(), 0600);
    return open(path.c_str(), O_RDWR | O_NONBLOCK);
  };
  auto comm = *made = new Communicator{rank, size};
  for (int peer = 0; peer < size; peer++) {
    comm->to.push_back(open_pipe(rank, peer));
    comm->from.push_back(open_pipe(peer, rank));
  }
  return IN_PROGRESS;
}

int ncclCommGetAsyncError(Communicator* comm, int* state) {
  if (comm->aborted) abort();
  return *state = comm->launching ? IN_PROGRESS : 0, 0;
}

int ncclCommFinalize(Communicator* comm) { return comm->kernels ? INVALID_USAGE : IN_PROGRESS; }

int ncclCommDestroy(Communicator*) {
  while (all_kernels) usleep(1000);
  return 0;
}

int ncclCommAbort(Communicator* comm) { return comm->aborted = true, ncclCommDestroy(comm); }

int ncclGroupStart() { return building = {}, 0; }

int ncclGroupEnd() {
  Communicator* comm = building.comm;
  if (comm->aborted || comm->launching.exchange(true)) return INVALID_USAGE;
  comm->kernels++, all_kernels++;
  std::thread([comm, kernel = building] {
    sleep(number("DOUBLE_LAUNCH_SECONDS", 0));
    enqueue(kernel.stream, [comm, kernel = kernel]() mutable {
      kernel.run();
      comm->kernels--, all_kernels--;
    });
    comm->launching = false;
  }).detach();
  return IN_PROGRESS;
}

int ncclSend(const char* at, size_t count, int type, int to, Communicator* comm, Stream* stream) {
  return building.add(comm, stream, true, to, at, count * SIZES[type]), 0;
}

int ncclRecv(char* at, size_t count, int type, int from, Communicator* comm, Stream* stream) {
  return building.add(comm, stream, false, from, at, count * SIZES[type]), 0;
}

int ncclBroadcast(const char* in, char* out, size_t count, int type, int root, Communicator* comm,
                  Stream* stream) {
  if (in != out) return INVALID_VALUE;
  if (comm->rank != root) return ncclRecv(out, count, type, root, comm, stream);
  for (int peer = 0; peer < comm->size; peer++) {
    ncclSend(in, peer == root ? 0 : count, type, peer, comm, stream);
  }
  return 0;
}

int ncclAllGather(const char* in, char* out, size_t count, int type, Communicator* comm,
                  Stream* stream) {
  for (int peer = 0; peer < comm->size; peer++) {
    ncclSend(in, count, type, peer, comm, stream);
    ncclRecv(out + peer * count * SIZES[type], count, type, peer, comm, stream);
  }
  return 0;
}

int ncclAllReduce(const char* in, char* out, size_t count, int type, int op, Communicator* comm,
                  Stream* stream) {
  return add_reduction(in, 0, out, count, type, op, -1, comm, stream);
}

int ncclReduce(const char* in, char* out, size_t count, int type, int op, int root,
               Communicator* comm, Stream* stream) {
  return add_reduction(in, 0, out, count, type, op, root, comm, stream);
}

int ncclReduceScatter(const char* in, char* out, size_t count, int type, int op, Communicator* comm,
                      Stream* stream) {
  return add_reduction(in, count * SIZES[type], out, count, type, op, -1, comm, stream);
}

}  // extern "C"
