// The double of cuBLAS: a naive strided, batched product on a stream of the driver's double. It
// refuses what cuBLAS documents as invalid. It sums in double precision. TF32 cuts the
// factors of `f32` short.

#include <algorithm>
#include <complex>
#include <cstring>
#include <type_traits>
#include <vector>

#include "driver/driver.h"

namespace cuda_double {

struct Handle {
    Context* context;
    Stream* stream;
};

// The values of `cublasStatus_t`, `cublasOperation_t`, `cudaDataType_t` and `cublasComputeType_t`.
enum class Blas {
    success = 0,
    not_initialized = 1,
    invalid_value = 7,
    failed = 13,
    unsupported = 15
};
enum class Operation { none = 0, transpose = 1 };
enum class Type { f32 = 0, f64 = 1, f16 = 2, c64 = 4, c128 = 5, bf16 = 14 };
enum class Compute { f32 = 68, f32_pedantic = 69, f64 = 70, f64_pedantic = 71, tf32 = 77 };

namespace {

struct BFloat16 {
    std::uint16_t bits;

    explicit BFloat16(float value) {
        std::uint32_t wide;
        std::memcpy(&wide, &value, sizeof wide);
        bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }

    explicit operator float() const {
        const std::uint32_t wide = std::uint32_t(bits) << 16;
        float value;
        std::memcpy(&value, &wide, sizeof value);
        return value;
    }
};

// A batch of column-major matrices, which are `rows` by `columns` after the operation.
struct Matrices {
    Address address;
    Operation operation;
    long rows, columns, leading, stride;

    long offset(long batch, long row, long column) const {
        const bool plain = operation == Operation::none;
        return batch * stride + (plain ? row + column * leading : column + row * leading);
    }

    bool is_valid() const {
        const bool plain = operation == Operation::none;
        return (plain || operation == Operation::transpose) && rows >= 0 && columns >= 0 &&
               leading >= std::max(1L, plain ? rows : columns);
    }

    bool lies_on(const Context* device, long batches, size_t element) const {
        if (rows == 0 || columns == 0 || batches == 0) return true;
        const size_t bytes = (offset(batches - 1, rows - 1, columns - 1) + 1) * element;
        return stride >= 0 && address % element == 0 && is_on_device(device, address, bytes);
    }
};

struct Product {
    Matrices a, b, c;
    long batches;
    bool is_tf32;
};

template <class Scale>
Scale factor(Scale value, bool is_tf32) {
    if constexpr (std::is_same_v<Scale, float>) {
        std::uint32_t bits;
        std::memcpy(&bits, &value, sizeof bits);
        bits &= is_tf32 ? ~0x1fffu : ~0u;
        std::memcpy(&value, &bits, sizeof bits);
    }
    return value;
}

// Elements are `Stored`, alpha and beta are `Scale`, and sums are `Sum`.
template <class Stored, class Scale, class Sum>
void multiply(const Product& product, Sum alpha, Sum beta) {
    const auto& [a, b, c, batches, is_tf32] = product;
    std::vector<Sum> left(a.rows * a.columns), sums(c.rows);
    for (long batch = 0; batch < batches; batch++) {
        const auto at = [&](const Matrices& matrices, long row, long column) -> Stored& {
            return reinterpret_cast<Stored*>(matrices.address)[matrices.offset(batch, row, column)];
        };
        for (long inner = 0; inner < a.columns; inner++) {
            for (long row = 0; row < a.rows; row++)
                left[inner * a.rows + row] = factor(Scale(at(a, row, inner)), is_tf32);
        }
        for (long column = 0; column < c.columns; column++) {
            std::fill(sums.begin(), sums.end(), Sum());
            for (long inner = 0; inner < a.columns; inner++) {
                const Sum right = factor(Scale(at(b, inner, column)), is_tf32);
                for (long row = 0; row < c.rows; row++)
                    sums[row] += left[inner * a.rows + row] * right;
            }
            for (long row = 0; row < c.rows; row++) {
                Sum result = alpha == Sum(1) ? sums[row] : alpha * sums[row];
                // With beta zero the output may hold anything, NaN included.
                if (beta != Sum()) result += beta * Sum(Scale(at(c, row, column)));
                at(c, row, column) = Stored(Scale(result));
            }
        }
    }
}

template <class Stored, class Scale, class Sum>
Blas submit(const Handle& handle, const Product& product, const void* alpha, const void* beta) {
    const Sum scale = *static_cast<const Scale*>(alpha), keep = *static_cast<const Scale*>(beta);
    const auto work = [=, device = handle.context]() -> Fault {
        for (const Matrices& matrices : {product.a, product.b, product.c}) {
            if (!matrices.lies_on(device, product.batches, sizeof(Stored))) {
                return {illegal_address,
                        "a matrix is misaligned, or outside the device's allocations"};
            }
        }
        note("cublas");
        multiply<Stored, Scale, Sum>(product, scale, keep);
        return {};
    };
    return in_context([&] { return enqueue(handle.stream, work); }) ? Blas::failed : Blas::success;
}

bool computes(Compute compute, Type type) {
    if (type == Type::f64 || type == Type::c128) {
        return compute == Compute::f64 || compute == Compute::f64_pedantic;
    }
    const bool single = type == Type::f32 || type == Type::c64;
    return compute == Compute::f32 || compute == Compute::f32_pedantic ||
           (single && compute == Compute::tf32);
}

}  // namespace

extern "C" {

Blas cublasCreate_v2(Handle** handle) {
    if (!setting("CUDA_DOUBLE_CUBLAS", 1)) return Blas::not_initialized;
    if (in_context([] { return success; })) return Blas::not_initialized;
    *handle = new Handle{current, nullptr};
    return Blas::success;
}

Blas cublasSetStream_v2(Handle* handle, Stream* stream) {
    if (!handle) return Blas::not_initialized;
    handle->stream = stream;
    return Blas::success;
}

Blas cublasSetMathMode(Handle* handle, int mode) {
    constexpr int no_reduced_precision_sums = 16, tf32 = 3;
    if (!handle) return Blas::not_initialized;
    return unsigned(mode & ~no_reduced_precision_sums) <= tf32 ? Blas::success
                                                               : Blas::invalid_value;
}

Blas cublasGemmStridedBatchedEx(Handle* handle, Operation on_a, Operation on_b, int m, int n, int k,
                                const void* alpha, Address a, Type a_type, int lda,
                                long long a_stride, Address b, Type b_type, int ldb,
                                long long b_stride, const void* beta, Address c, Type type, int ldc,
                                long long c_stride, int batches, Compute compute,
                                int /* algorithm */) {
    if (!handle) return Blas::not_initialized;
    if (handle->context != current) {
        refuse(invalid_context, "a cuBLAS handle was used outside its context");
        return Blas::failed;
    }
    const Product product = {{a, on_a, m, k, lda, a_stride},
                             {b, on_b, k, n, ldb, b_stride},
                             {c, Operation::none, m, n, ldc, c_stride},
                             batches,
                             compute == Compute::tf32};
    if (!product.a.is_valid() || !product.b.is_valid() || !product.c.is_valid() || batches < 0 ||
        !alpha || !beta) {
        refuse(invalid_value, "a product has an invalid size, operation or leading dimension");
        return Blas::invalid_value;
    }
    if (a_type != type || b_type != type || !computes(compute, type)) return Blas::unsupported;

    using C64 = std::complex<float>;
    using C128 = std::complex<double>;
    switch (type) {
        case Type::f16: return submit<_Float16, float, double>(*handle, product, alpha, beta);
        case Type::bf16: return submit<BFloat16, float, double>(*handle, product, alpha, beta);
        case Type::f32: return submit<float, float, double>(*handle, product, alpha, beta);
        case Type::f64: return submit<double, double, double>(*handle, product, alpha, beta);
        case Type::c64: return submit<C64, C64, C128>(*handle, product, alpha, beta);
        case Type::c128: return submit<C128, C128, C128>(*handle, product, alpha, beta);
    }
    return Blas::unsupported;
}

Blas cublasGemmEx(Handle* handle, Operation on_a, Operation on_b, int m, int n, int k,
                  const void* alpha, Address a, Type a_type, int lda, Address b, Type b_type,
                  int ldb, const void* beta, Address c, Type type, int ldc, Compute compute,
                  int algorithm) {
    return cublasGemmStridedBatchedEx(handle, on_a, on_b, m, n, k, alpha, a, a_type, lda, 0, b,
                                      b_type, ldb, 0, beta, c, type, ldc, 0, 1, compute, algorithm);
}
}

}  // namespace cuda_double
