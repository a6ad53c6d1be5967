// The double of NCCL. It refuses whatever could hang the real one: a collective that some member
// does not call, or calls with other arguments or at another time, and two communicators at work on
// one GPU.
//
// Communicators must be non-blocking. A call takes effect only at the second poll after it, and a
// collective runs at a later one.
//
// Members in other processes are reached through files, so nothing here opens a socket.

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "driver/driver.h"

namespace cuda_double {

struct Event;

extern "C" {
Status cuMemAlloc_v2(Address*, size_t);
Status cuEventCreate(Event**, unsigned);
Status cuEventRecord(Event*, Stream*);
Status cuStreamWaitEvent(Stream*, Event*, unsigned);
}

// The values of `ncclResult_t` and `ncclDataType_t`.
enum class Nccl {
    success = 0, cuda_error = 1, system_error = 2, invalid_argument = 4, invalid_usage = 5,
    remote_error = 6, in_progress = 7
};
enum class Number { u8 = 1, i64 = 4, f32 = 7, f64 = 8 };
// The values of NCCL_DOUBLE_FAULT.
enum Misdeed { none, fails_to_start, sums_wrongly, hangs_at_start, hangs, loses_a_link };

struct UniqueId {
    char folder[128];
};

struct Config {
    size_t size;
    unsigned magic, version;
    int blocking;
};

struct Clique {
    int size;
    // Empty if all members are in this process.
    std::string folder;
    long calls = 0;
    Nccl state = Nccl::success;
    // The call in progress, and how often it has been polled for.
    std::function<Nccl()> pending = nullptr;
    int polls = 0;
    // Those of the last collective, unless it is stalled.
    std::vector<Stream*> streams = {};
    // The names and types that have buffers.
    std::set<std::pair<std::string, Number>> connected = {};
};

struct Comm {
    std::shared_ptr<Clique> clique;
    int rank;
    Context* context;
    bool aborted;
};

namespace {

using Bytes = std::string;

struct Call {
    std::string name;
    Address from, to;
    size_t count;
    Number type;
    int root;
    Comm* comm;
    Stream* stream;

    size_t bytes() const { return count * (type == Number::u8 ? 1 : type == Number::f32 ? 4 : 8); }
    size_t sent() const { return bytes() * (name == "reduce_scatter" ? comm->clique->size : 1); }
    size_t received() const { return bytes() * (name == "all_gather" ? comm->clique->size : 1); }
    std::string signature() const {
        return name + " " + std::to_string(count) + " " + std::to_string(int(type)) + " " +
               std::to_string(root);
    }
};

thread_local int depth = 0;
thread_local std::vector<Call> grouped;
thread_local std::vector<Comm*> starting;
int live_comms = 0;
// For each GPU, the group whose collectives have not run yet, and how many those are.
std::pair<const Clique*, int> busy[device_count];

Nccl misuse(const std::string& why) {
    refuse(invalid_value, "NCCL: " + why);
    return Nccl::invalid_usage;
}

bool commits(Misdeed misdeed) { return setting("NCCL_DOUBLE_FAULT", none) == misdeed; }

void log(const std::string& line) {
    if (const char* path = std::getenv("NCCL_DOUBLE_LOG")) {
        std::ofstream(path, std::ios::app) << line + "\n";
    }
}

// The real one's threads would go on using memory that the driver has freed.
void audit_exit() {
    if (live_comms) misuse("a communicator has outlived CUDA"), _exit(70);
}

Nccl defer(Clique& clique, std::function<Nccl()> call) {
    if (clique.state != Nccl::success) return misuse("a communicator is busy, or has failed");
    clique.pending = std::move(call), clique.polls = 0;
    return clique.state = Nccl::in_progress;
}

// What each process has brought, or nothing if one does not come.
std::vector<Bytes> meet(const Clique& clique, int rank, long call, const Bytes& own) {
    const auto path = [&](int rank) {
        return clique.folder + "/" + std::to_string(call) + "-" + std::to_string(rank);
    };
    std::ofstream(path(rank) + ".part", std::ios::binary) << own;
    std::filesystem::rename(path(rank) + ".part", path(rank));
    std::vector<Bytes> all;
    for (int other = 0, patience = 60'000; other < clique.size; other++) {
        while (!std::filesystem::exists(path(other))) {
            if (--patience == 0) return {};
            std::this_thread::sleep_for(std::chrono::milliseconds(1));
        }
        std::ifstream file(path(other), std::ios::binary);
        all.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
    }
    return all;
}

template <class T>
void add(Bytes& sums, const Bytes& terms) {
    for (size_t at = 0; at < sums.size(); at += sizeof(T)) {
        T sum, term;
        std::memcpy(&sum, &sums[at], sizeof sum);
        std::memcpy(&term, &terms[at], sizeof term);
        sum += term;
        std::memcpy(&sums[at], &sum, sizeof sum);
    }
}

Bytes result(const Call& call, const std::vector<Bytes>& sources) {
    if (call.name == "broadcast") return sources[call.root];
    Bytes whole = sources[0];
    for (size_t rank = 1; rank < sources.size() && !commits(sums_wrongly); rank++) {
        if (call.name == "all_gather") whole += sources[rank];
        else if (call.type == Number::f32) add<float>(whole, sources[rank]);
        else if (call.type == Number::f64) add<double>(whole, sources[rank]);
        else add<std::uint64_t>(whole, sources[rank]);
    }
    const bool scatters = call.name == "reduce_scatter";
    return whole.substr(scatters ? call.comm->rank * call.bytes() : 0, call.received());
}

Fault run(const std::vector<Call>& calls, long number) {
    const Clique& clique = *calls[0].comm->clique;
    std::vector<Bytes> sources;
    for (const Call& call : calls) {
        busy[call.comm->context->ordinal].second--;
        if (!is_on_device(call.comm->context, call.from, call.sent()) ||
            !is_on_device(call.comm->context, call.to, call.received())) {
            return {illegal_address, "NCCL: " + call.name + " outside its GPU's memory"};
        }
        sources.emplace_back(reinterpret_cast<const char*>(call.from), call.sent());
    }
    if (!clique.folder.empty()) {
        const Bytes signature = calls[0].signature() + "\n";
        sources = meet(clique, calls[0].comm->rank, number, signature + sources[0]);
        if (sources.empty()) return {launch_failed, "NCCL: a rank never called " + signature};
        for (Bytes& source : sources) {
            if (source.rfind(signature, 0)) return {launch_failed, "NCCL: the ranks' calls differ"};
            source.erase(0, signature.size());
        }
    }
    if (is_dropped(calls[0].bytes(), setting("CUDA_DOUBLE_PEER_ACCESS", 1))) return {};
    for (const Call& call : calls) {
        result(call, sources).copy(reinterpret_cast<char*>(call.to), call.received());
    }
    return {};
}

// Makes `waiter`'s stream wait for what `other`'s holds now.
bool follow(const Call& waiter, const Call& other) {
    Event* event;
    current = other.comm->context;
    if (cuEventCreate(&event, 0) || cuEventRecord(event, other.stream)) return false;
    current = waiter.comm->context;
    return !cuStreamWaitEvent(waiter.stream, event, 0);
}

Nccl launch(std::vector<Call> calls) {
    Clique& clique = *calls[0].comm->clique;
    std::sort(calls.begin(), calls.end(),
              [](auto& a, auto& b) { return a.comm->rank < b.comm->rank; });
    if (calls.size() != (clique.folder.empty() ? size_t(clique.size) : 1)) {
        return misuse("a group must hold one call for each member in this process");
    }
    long number;
    {
        std::lock_guard guard(lock);
        for (size_t at = 0; at < calls.size(); at++) {
            const Comm& comm = *calls[at].comm;
            if (comm.aborted) return misuse("a communicator was used after its abort");
            if (comm.clique.get() != &clique || (at > 0 && comm.rank != int(at)) ||
                calls[at].signature() != calls[0].signature()) {
                return misuse("the members' calls differ");
            }
            auto& [user, unfinished] = busy[comm.context->ordinal];
            if (unfinished++ && user != &clique) return misuse("two groups share a GPU at once");
            user = &clique;
        }
        number = ++clique.calls;
    }
    log(calls[0].signature());
    Context* const before = current;
    if (clique.connected.emplace(calls[0].name, calls[0].type).second) {
        for (const Call& call : calls) {
            Address buffer;
            current = call.comm->context;
            const size_t bytes = setting("NCCL_DOUBLE_BUFFER_MB", 1) << 20;
            if (cuMemAlloc_v2(&buffer, bytes)) return current = before, Nccl::cuda_error;
        }
    }
    clique.streams.clear();
    if ((commits(hangs) || commits(loses_a_link)) && number > setting("NCCL_DOUBLE_SOUND_CALLS", 0)) {
        std::lock_guard guard(lock);
        for (const Call& call : calls) stall(call.stream, &call.comm->aborted);
        current = before;
        return Nccl::success;
    }
    bool queued = true;
    for (const Call& call : calls) queued &= follow(calls[0], call);
    const auto work = [=] { return run(calls, number); };
    queued &= !in_context([&] { return enqueue(calls[0].stream, work); });
    for (const Call& call : calls) queued &= follow(call, calls[0]);
    for (const Call& call : calls) clique.streams.push_back(call.stream);
    current = before;
    return queued ? Nccl::success : misuse("a stream is not of its communicator's GPU");
}

Nccl start(const std::vector<Comm*>& comms) {
    Clique& clique = *comms[0]->clique;
    if (commits(hangs_at_start)) return Nccl::in_progress;
    std::vector<Bytes> gpus;
    for (const Comm* comm : comms) gpus.push_back(std::to_string(comm->context->ordinal));
    if (comms.size() == size_t(clique.size)) {
        std::filesystem::remove(std::exchange(clique.folder, ""));
    } else {
        gpus = meet(clique, comms[0]->rank, 0, Bytes(gpus[0]));
    }
    if (gpus.empty() || commits(fails_to_start)) return Nccl::system_error;
    std::sort(gpus.begin(), gpus.end());
    const bool repeats = std::adjacent_find(gpus.begin(), gpus.end()) != gpus.end();
    return repeats ? misuse("a GPU repeats") : Nccl::success;
}

Nccl end_group() {
    if (depth > 0) return Nccl::success;
    if (const auto comms = std::exchange(starting, {}); !comms.empty()) {
        return defer(*comms[0]->clique, [=] { return start(comms); });
    }
    if (const auto calls = std::exchange(grouped, {}); !calls.empty()) {
        return defer(*calls[0].comm->clique, [=] { return launch(calls); });
    }
    return Nccl::success;
}

Nccl issue(Call call, int operation = 0) {
    const bool sums = call.name == "all_reduce" || call.name == "reduce_scatter";
    const bool known = call.type == Number::i64 || call.type == Number::f32 ||
                       call.type == Number::f64 || (call.type == Number::u8 && !sums);
    if (!known || operation != 0 || call.root < 0 || call.root >= call.comm->clique->size) {
        return Nccl::invalid_argument;
    }
    grouped.push_back(call);
    return end_group();
}

}  // namespace

extern "C" {

Nccl ncclGetVersion(int* version) { return *version = 22800, Nccl::success; }

const char* ncclGetErrorString(Nccl) { return "refused by the double"; }

Nccl ncclGetUniqueId(UniqueId* id) {
    const auto pattern = std::filesystem::temp_directory_path() / "nccl-double-XXXXXX";
    *id = {};
    pattern.string().copy(id->folder, sizeof id->folder - 1);
    return mkdtemp(id->folder) ? Nccl::success : Nccl::system_error;
}

Nccl ncclCommInitRankConfig(Comm** comm, int size, UniqueId id, int rank, const Config* config) {
    if (!current) return misuse("no context is current");
    if (config->magic != 0xcafebeef || config->size < sizeof(Config)) return Nccl::invalid_argument;
    if (config->version < 21400 || config->blocking != 0) {
        return misuse("a blocking communicator cannot be aborted safely");
    }
    [[maybe_unused]] static const int registered = std::atexit(audit_exit);
    const auto clique = starting.empty() ? std::make_shared<Clique>(Clique{size, id.folder})
                                         : starting[0]->clique;
    starting.push_back(*comm = new Comm{clique, rank, current, false});
    live_comms++;
    return end_group();
}

Nccl ncclCommGetAsyncError(Comm* comm, Nccl* state) {
    if (comm->aborted) return misuse("a communicator was used after its abort");
    Clique& clique = *comm->clique;
    if (clique.pending) {
        if (++clique.polls > 1) clique.state = std::exchange(clique.pending, nullptr)();
    } else if (++clique.polls > 4) {
        std::lock_guard guard(lock);
        for (Stream* stream : clique.streams) finish(stream);
        const bool is_stalled = clique.calls > 0 && clique.streams.empty();
        if (is_stalled && commits(loses_a_link)) clique.state = Nccl::remote_error;
    }
    return *state = clique.state, Nccl::success;
}

Nccl ncclCommAbort(Comm* comm) {
    std::lock_guard guard(lock);
    if (comm->aborted) return misuse("a communicator was aborted twice");
    comm->aborted = true;
    // A collective that it has queued is void.
    busy[comm->context->ordinal] = {};
    live_comms--;
    log("abort");
    return Nccl::success;
}

Nccl ncclGroupStart() { return depth++, Nccl::success; }

Nccl ncclGroupEnd() { return depth == 0 ? misuse("no group is open") : (depth--, end_group()); }

Nccl ncclAllReduce(Address from, Address to, size_t count, Number type, int operation, Comm* comm,
                   Stream* stream) {
    return issue({"all_reduce", from, to, count, type, 0, comm, stream}, operation);
}

Nccl ncclBroadcast(Address from, Address to, size_t count, Number type, int root, Comm* comm,
                   Stream* stream) {
    return issue({"broadcast", from, to, count, type, root, comm, stream});
}

Nccl ncclAllGather(Address from, Address to, size_t count, Number type, Comm* comm,
                   Stream* stream) {
    return issue({"all_gather", from, to, count, type, 0, comm, stream});
}

Nccl ncclReduceScatter(Address from, Address to, size_t count, Number type, int operation,
                       Comm* comm, Stream* stream) {
    return issue({"reduce_scatter", from, to, count, type, 0, comm, stream}, operation);
}
}

}  // namespace cuda_double
