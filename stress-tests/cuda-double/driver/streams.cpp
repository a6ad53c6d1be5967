// Streams and events, which keep only the order that they promise.
//
// Work runs when the host waits for it, and no sooner. Some waits run nothing else, which exposes a
// reader that did not wait for its writer. The others first run all other streams as far as they
// can go, which exposes a writer that did not wait for an earlier reader.

#include <chrono>
#include <deque>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "driver.h"

namespace cuda_double {

// The point at which a stream has done its first `count` entries.
struct Mark {
    Stream* stream;
    size_t count;
};

// Work, or else a wait for `after`.
struct Entry {
    std::function<Fault()> work;
    Mark after;
    const bool* released = nullptr;

    bool is_stalled() const { return released && !*released; }
};

struct Stream {
    Context* context;
    std::deque<Entry> pending;
    size_t done;

    Mark end() { return {this, done + pending.size()}; }
};

struct Event {
    Context* context;
    Mark recorded;
    bool is_timed;
    std::optional<std::chrono::steady_clock::time_point> reached;
};

namespace {

auto& streams = *new std::vector<Stream*>;

bool is_reached(Mark mark) { return !mark.stream || mark.stream->done >= mark.count; }

void pause() {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    lock.lock();
}

void run_to(Mark mark) {
    while (!is_reached(mark)) {
        Stream& stream = *mark.stream;
        const Entry& next = stream.pending.front();
        if (next.is_stalled() || !is_reached(next.after)) {
            // Either lets other threads in, which may run this entry.
            next.is_stalled() ? pause() : run_to(next.after);
            continue;
        }
        if (next.work && !stream.context->fatal) {
            const Fault fault = next.work();
            if (fault.status) stream.context->fatal = refuse(fault.status, fault.what);
        }
        stream.pending.pop_front();
        stream.done++;
    }
}

void wait_for(Mark mark) {
    if (is_reached(mark)) return;
    static std::mt19937 coin(setting("CUDA_DOUBLE_SEED", 1));
    if (coin() % 2) {
        for (Stream* other : streams) {
            if (other == mark.stream) continue;
            while (!other->pending.empty() && !other->pending.front().is_stalled() &&
                   is_reached(other->pending.front().after)) {
                run_to({other, other->done + 1});
            }
        }
    }
    run_to(mark);
}

Status refuse_stream() { return refuse(invalid_handle, "not a stream of the current context"); }

}  // namespace

bool is_own(const Stream* stream) { return stream && stream->context == current; }

Status enqueue(Stream* stream, std::function<Fault()> work) {
    if (!is_own(stream)) return refuse_stream();
    stream->pending.push_back({std::move(work), {}});
    return success;
}

void stall(Stream* stream, const bool* released) {
    stream->pending.push_back({nullptr, {}, released});
}

void finish(Stream* stream) { wait_for(stream->end()); }

void finish_all(const Context* context) {
    for (Stream* stream : std::vector(streams)) {
        if (stream->context == context) finish(stream);
    }
}

extern "C" {

Status cuStreamCreate(Stream** stream, unsigned flags) {
    return in_context([&] {
        if (flags > 1) return invalid_value;
        *stream = streams.emplace_back(new Stream{current, {}, 0});
        return success;
    });
}

Status cuStreamWaitEvent(Stream* stream, Event* event, unsigned flags) {
    return in_context([&] {
        if (!is_own(stream)) return refuse_stream();
        if (!event->context) return refuse(invalid_handle, "a wait for a destroyed event");
        if (flags != 0) return invalid_value;
        stream->pending.push_back({nullptr, event->recorded});
        return success;
    });
}

Status cuEventCreate(Event** event, unsigned flags) {
    return in_context([&] {
        if (flags > 7) return invalid_value;
        *event = new Event{current, {}, !(flags & 2), {}};
        return success;
    });
}

Status cuEventRecord(Event* event, Stream* stream) {
    return in_context([&] {
        if (!is_own(stream)) return refuse_stream();
        if (event->context != current) return refuse(invalid_handle, "not this context's event");
        if (event->is_timed) {
            const auto stamp = [event] {
                event->reached = std::chrono::steady_clock::now();
                return Fault{};
            };
            event->reached.reset();
            if (stream->pending.empty()) {
                stamp();
            } else {
                stream->pending.push_back({stamp, {}});
            }
        }
        event->recorded = stream->end();
        return success;
    });
}

Status cuEventQuery(Event* event) {
    // Waiting for the lock would be waiting for the work.
    const std::unique_lock guard(lock, std::try_to_lock);
    if (!guard) return not_ready;
    if (!event->context) return refuse(invalid_handle, "a query of a destroyed event");
    return is_reached(event->recorded) ? event->context->fatal : not_ready;
}

Status cuEventSynchronize(Event* event) {
    std::unique_lock guard(lock);
    const Context* context = event->context;
    const Mark mark = event->recorded;
    if (!context) return refuse(invalid_handle, "a wait for a destroyed event");
    if (!is_reached(mark)) {
        // Lets the host run ahead, even if one of its threads waits for each event at once.
        guard.unlock();
        std::this_thread::sleep_for(std::chrono::microseconds(setting("CUDA_DOUBLE_LAG_US", 100)));
        guard.lock();
        wait_for(mark);
    }
    return context->fatal;
}

Status cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    return in_context([&] {
        for (const Event* event : {start, end}) {
            if (event->context != current) return refuse(invalid_handle, "not this context's event");
            if (!event->is_timed) return refuse(invalid_handle, "the time of an untimed event");
            if (!event->reached) return refuse(invalid_handle, "the time of an event to come");
        }
        const std::chrono::duration<float, std::milli> between = *end->reached - *start->reached;
        *milliseconds = between.count();
        return success;
    });
}

Status cuEventDestroy_v2(Event* event) {
    std::lock_guard guard(lock);
    if (!event->context) return refuse(invalid_handle, "an event was destroyed twice");
    // The record stays, so that a later use is noticed.
    event->context = nullptr;
    return success;
}
}

}  // namespace cuda_double
