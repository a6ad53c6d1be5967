// Shows that the double catches what it is there to catch. Each scenario runs twice, in processes
// of its own: as it should be written, when it must pass, and with one bug, when it must not.

#include <sys/wait.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>

using Address = std::uintptr_t;
using Handle = void*;

extern "C" {
int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(Handle*, int);
int cuCtxSetCurrent(Handle);
int cuMemAlloc_v2(Address*, size_t);
int cuMemFree_v2(Address);
int cuMemsetD8Async(Address, unsigned char, size_t, Handle);
int cuMemcpyDtoHAsync_v2(void*, Address, size_t, Handle);
int cuStreamCreate(Handle*, unsigned);
int cuStreamWaitEvent(Handle, Handle, unsigned);
int cuEventCreate(Handle*, unsigned);
int cuEventRecord(Handle, Handle);
int cuModuleLoadData(Handle*, const char*);
int cuModuleGetFunction(Handle*, Handle, const char*);
int cuLaunchKernel(Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   Handle, void**, void**);
}

namespace {

constexpr int threads = 64, caught = 3;

void require(bool condition) {
    if (!condition) _exit(caught);
}

void check(int status) { require(status == 0); }

void use_device(int ordinal) {
    Handle context;
    check(cuDevicePrimaryCtxRetain(&context, ordinal));
    check(cuCtxSetCurrent(context));
}

Handle new_stream() {
    Handle stream;
    check(cuStreamCreate(&stream, 1));
    return stream;
}

Address new_ints(int count) {
    Address address;
    check(cuMemAlloc_v2(&address, count * sizeof(int)));
    return address;
}

void order(Handle first, Handle second) {
    Handle event;
    check(cuEventCreate(&event, 0));
    check(cuEventRecord(event, first));
    check(cuStreamWaitEvent(second, event, 0));
}

int first_int(Address address, Handle stream) {
    int value;
    check(cuMemcpyDtoHAsync_v2(&value, address, sizeof value, stream));
    return value;
}

// Runs one block of a kernel with this body, which may use `t`, `p.data` and `p.bug`.
void launch(const std::string& body, Address data, bool bug, Handle stream) {
    const std::string source =
        "struct Params { int* data; long long bug; };\n"
        "extern \"C\" __global__ void kernel(const Params p) { int t = threadIdx.x; " +
        body + " }";
    Handle module, function;
    check(cuModuleLoadData(&module, source.c_str()));
    check(cuModuleGetFunction(&function, module, "kernel"));
    Address params[] = {data, bug};
    void* arguments[] = {params};
    check(cuLaunchKernel(function, 1, 1, 1, threads, 1, 1, 0, stream, arguments, nullptr));
}

// It runs twice, because the order of threads alternates.
void expect_of_kernel(const std::string& body, int length, int expected, bool bug) {
    const Handle stream = new_stream();
    for (int round = 0; round < 2; round++) {
        const Address data = new_ints(length);
        launch(body, data, bug, stream);
        require(first_int(data, stream) == expected);
    }
}

void read_before_write(bool bug) {
    const Handle writer = new_stream(), reader = new_stream();
    for (int round = 0; round < 16; round++) {
        const Address data = new_ints(1);
        check(cuMemsetD8Async(data, 0, sizeof(int), writer));
        if (!bug) order(writer, reader);
        require(first_int(data, reader) == 0);
    }
}

void write_before_read(bool bug) {
    const Handle writer = new_stream(), reader = new_stream();
    for (int round = 0; round < 16; round++) {
        const Address data = new_ints(2);
        launch("if (t == 0) p.data[0] = p.data[1];", data, false, reader);
        if (!bug) order(reader, writer);
        check(cuMemsetD8Async(data + sizeof(int), 0, sizeof(int), writer));
        require(first_int(data, reader) == -1);
    }
}

void missing_barrier(bool bug) {
    expect_of_kernel(
        "__shared__ int s[64]; s[t] = t; if (!p.bug) __syncthreads(); p.data[t] = s[63 - t];",
        threads, 63, bug);
}

void divergent_barrier(bool bug) {
    expect_of_kernel("p.data[t] = 1; if (t < 64 - p.bug) __syncthreads();", threads, 1, bug);
}

void divergent_shuffle(bool bug) {
    expect_of_kernel("if (t < 64 - p.bug) p.data[t] = __shfl_down_sync(~0u, t, 5);", threads, 5,
                     bug);
}

void read_overrun(bool bug) {
    expect_of_kernel("p.data[t] = 1; (void)*(volatile int*)(p.data + t + p.bug);", threads, 1, bug);
}

void small_write_overrun(bool bug) {
    expect_of_kernel("if (t < 5 + p.bug) p.data[t] = 1;", 5, 1, bug);
}

void shared_overrun(bool bug) {
    expect_of_kernel("__shared__ int s[64]; s[t + p.bug] = 1; p.data[t] = 1;", threads, 1, bug);
}

void misaligned_store(bool bug) {
    expect_of_kernel("p.data[0] = 1; *(long long*)(p.data + 2 + p.bug) = 0;", threads, 1, bug);
}

void use_after_free(bool bug) {
    const Handle stream = new_stream();
    const Address data = new_ints(threads), other = new_ints(1);
    if (bug) check(cuMemFree_v2(data));
    launch("p.data[t] = 1;", data, false, stream);
    first_int(other, stream);
}

void wrong_context(bool bug) {
    const Handle stream = new_stream();
    const Address data = new_ints(threads);
    use_device(bug);
    launch("p.data[t] = 1;", data, false, stream);
}

int outcome(void (*scenario)(bool), bool bug) {
    const pid_t child = fork();
    if (child == 0) {
        check(cuInit(0));
        use_device(0);
        scenario(bug);
        _exit(0);
    }
    int status;
    waitpid(child, &status, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

}  // namespace

int main() {
    const std::pair<const char*, void (*)(bool)> scenarios[] = {
        {"a reader that does not wait for a stream", read_before_write},
        {"a writer that does not wait for a stream", write_before_read},
        {"a missing barrier", missing_barrier},
        {"a divergent barrier", divergent_barrier},
        {"a divergent shuffle", divergent_shuffle},
        {"a read past an allocation", read_overrun},
        {"a write just past an allocation", small_write_overrun},
        {"a write past a shared array", shared_overrun},
        {"a misaligned store", misaligned_store},
        {"a use after free", use_after_free},
        {"a launch in the wrong context", wrong_context},
    };
    bool all_caught = true;
    for (const auto& [name, scenario] : scenarios) {
        const bool sound = outcome(scenario, false) == 0,
                   noticed = outcome(scenario, true) == caught;
        std::printf("%s: %s\n", !sound ? "FALSE ALARM" : noticed ? "caught" : "MISSED", name);
        all_caught &= sound && noticed;
    }
    return all_caught ? EXIT_SUCCESS : EXIT_FAILURE;
}
