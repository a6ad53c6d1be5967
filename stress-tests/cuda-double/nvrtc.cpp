// The double of NVRTC. It compiles nothing: its "cubin" and its "PTX" are the source, which the
// driver's double hands to g++.

#include <algorithm>
#include <cstring>
#include <iterator>
#include <string>

namespace {

// The values of `nvrtcResult`.
enum Status { success = 0, invalid_input = 3, invalid_program = 4, invalid_option = 5 };

#if MAJOR == 12
constexpr int architectures[] = {70, 75, 80, 86, 89, 90};
#else
constexpr int architectures[] = {75, 80, 86, 89, 90};
#endif

struct Program {
    std::string source;
    std::string image;
    std::string log;
};

Status size_of(const std::string& text, size_t* size) {
    *size = text.size() + 1;
    return success;
}

Status copy(const std::string& text, char* to) {
    std::memcpy(to, text.c_str(), text.size() + 1);
    return success;
}

}  // namespace

extern "C" {

Status nvrtcVersion(int* major, int* minor) {
    *major = MAJOR;
    *minor = 0;
    return success;
}

Status nvrtcGetNumSupportedArchs(int* count) {
    *count = std::size(architectures);
    return success;
}

Status nvrtcGetSupportedArchs(int* supported) {
    std::copy(std::begin(architectures), std::end(architectures), supported);
    return success;
}

Status nvrtcCreateProgram(void** program, const char* source, const char*, int headers,
                          const char* const*, const char* const*) {
    if (!source || headers != 0) return invalid_input;
    *program = new Program{source, "", ""};
    return success;
}

Status nvrtcCompileProgram(void* handle, int count, const char* const* options) {
    Program& program = *static_cast<Program*>(handle);
    const auto forbids_contraction = [](std::string option) { return option == "--fmad=false"; };
    if (std::none_of(options, options + count, forbids_contraction)) {
        program.log = "the test double never contracts, so it stands in only for --fmad=false";
        return invalid_option;
    }
    program.image = program.source;
    return success;
}

Status nvrtcGetProgramLogSize(void* program, size_t* size) {
    return size_of(static_cast<Program*>(program)->log, size);
}

Status nvrtcGetProgramLog(void* program, char* log) {
    return copy(static_cast<Program*>(program)->log, log);
}

Status nvrtcGetCUBINSize(void* program, size_t* size) {
    return size_of(static_cast<Program*>(program)->image, size);
}

Status nvrtcGetCUBIN(void* program, char* cubin) {
    return copy(static_cast<Program*>(program)->image, cubin);
}

Status nvrtcGetPTXSize(void* program, size_t* size) { return nvrtcGetCUBINSize(program, size); }

Status nvrtcGetPTX(void* program, char* ptx) { return nvrtcGetCUBIN(program, ptx); }

Status nvrtcDestroyProgram(void** program) {
    if (!program || !*program) return invalid_program;
    delete static_cast<Program*>(*program);
    *program = nullptr;
    return success;
}
}
