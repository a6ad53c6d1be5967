// The double of NCCL. It refuses whatever could hang the real one: a collective that some member
// does not call, or calls with other arguments or at another time, and two communicators at work on
// one GPU.
//
// Members in other processes are reached through files, so nothing here opens a socket.

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <thread>
#include <vector>

#include "driver/driver.h"

namespace cuda_double {

struct Event;

extern "C" {
Status cuDevicePrimaryCtxRetain(Context**, int);
Status cuEventCreate(Event**, unsigned);
Status cuEventRecord(Event*, Stream*);
Status cuStreamWaitEvent(Stream*, Event*, unsigned);
}

// The values of `ncclResult_t` and `ncclDataType_t`.
enum class Nccl { success = 0, system_error = 2, invalid_argument = 4, invalid_usage = 5 };
enum class Number { u8 = 1, i64 = 4, f32 = 7, f64 = 8 };
// The values of NCCL_DOUBLE_FAULT.
enum Misdeed {
    none, fails_to_start, sums_wrongly, hangs_at_start, hangs_after_its_check, hangs_always
};

struct UniqueId {
    char folder[128];
};

struct Clique {
    int size;
    // Empty if all members are in this process.
    std::string folder;
    long calls;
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
// For each GPU, the group whose collectives have not run yet, and how many those are.
std::pair<const Clique*, int> busy[device_count];

Nccl misuse(const std::string& why) {
    refuse(invalid_value, "NCCL: " + why);
    return Nccl::invalid_usage;
}

bool commits(Misdeed misdeed) { return setting("NCCL_DOUBLE_FAULT", none) == misdeed; }

void hang() { std::this_thread::sleep_for(std::chrono::hours(1)); }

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
    if (commits(hangs_always) || (commits(hangs_after_its_check) && clique.calls > 0)) hang();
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
    if (const char* log = std::getenv("NCCL_DOUBLE_LOG")) {
        std::ofstream(log, std::ios::app) << calls[0].signature() + "\n";
    }
    Context* const before = current;
    bool queued = true;
    for (const Call& call : calls) queued &= follow(calls[0], call);
    const auto work = [=] { return run(calls, number); };
    queued &= !in_context([&] { return enqueue(calls[0].stream, work); });
    for (const Call& call : calls) queued &= follow(call, calls[0]);
    current = before;
    return queued ? Nccl::success : misuse("a stream is not of its communicator's GPU");
}

Nccl issue(Call call, int operation = 0) {
    const bool sums = call.name == "all_reduce" || call.name == "reduce_scatter";
    const bool known = call.type == Number::i64 || call.type == Number::f32 ||
                       call.type == Number::f64 || (call.type == Number::u8 && !sums);
    if (!known || operation != 0 || call.root < 0 || call.root >= call.comm->clique->size) {
        return Nccl::invalid_argument;
    }
    if (depth == 0) return launch({call});
    grouped.push_back(call);
    return Nccl::success;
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

Nccl ncclCommInitAll(Comm** comms, int count, const int* ordinals) {
    if (commits(fails_to_start)) return Nccl::system_error;
    if (commits(hangs_at_start)) hang();
    const auto clique = std::make_shared<Clique>(Clique{count, "", 0});
    for (int rank = 0; rank < count; rank++) {
        if (std::count(ordinals, ordinals + rank, ordinals[rank])) return misuse("a GPU repeats");
        comms[rank] = new Comm{clique, rank, nullptr, false};
        if (cuDevicePrimaryCtxRetain(&comms[rank]->context, ordinals[rank])) {
            return Nccl::invalid_argument;
        }
    }
    return Nccl::success;
}

Nccl ncclCommInitRank(Comm** comm, int size, UniqueId id, int rank) {
    if (!current) return misuse("no context is current");
    if (commits(hangs_at_start)) hang();
    *comm = new Comm{std::make_shared<Clique>(Clique{size, id.folder, 0}), rank, current, false};
    auto gpus = meet(*(*comm)->clique, rank, 0, std::to_string(current->ordinal));
    if (gpus.empty() || commits(fails_to_start)) return Nccl::system_error;
    std::sort(gpus.begin(), gpus.end());
    const bool repeats = std::adjacent_find(gpus.begin(), gpus.end()) != gpus.end();
    return repeats ? misuse("a GPU repeats") : Nccl::success;
}

Nccl ncclCommAbort(Comm* comm) {
    std::lock_guard guard(lock);
    if (comm->aborted) return misuse("a communicator was aborted twice");
    comm->aborted = true;
    if (const char* log = std::getenv("NCCL_DOUBLE_LOG"); log && commits(hangs_always)) {
        std::ofstream(std::string(log) + ".aborted");
    }
    return Nccl::success;
}

Nccl ncclGroupStart() { return depth++, Nccl::success; }

Nccl ncclGroupEnd() {
    if (depth == 0) return misuse("no group is open");
    if (--depth > 0 || grouped.empty()) return Nccl::success;
    std::vector<Call> calls;
    calls.swap(grouped);
    return launch(calls);
}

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
