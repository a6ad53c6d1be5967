// Follows a kernel's source, and describes it to the driver.

#define DOUBLE_QUOTED(text) #text
#define DOUBLE_EXPANDED(macro) DOUBLE_QUOTED(macro)

extern "C" {

// The linker defines these.
__attribute__((visibility("hidden"))) extern char __bss_start[], _end[];
__attribute__((visibility("hidden"), weak)) extern const char __start_meetings[];

__attribute__((visibility("default"))) void cuda_double_describe(cuda_double::Kernel* described) {
    *described = {
        DOUBLE_EXPANDED(kernel),
        &cuda_double::position,
        [](const void* params) { kernel(*static_cast<const Params*>(params)); },
        sizeof(Params),
        __bss_start,
        _end,
        __start_meetings,
    };
}
}
