// The C interface: load a layer, and continue sequences with it.
//
// Its ABI is stable. It has no structs, later versions only add functions and values, and a program
// keeps working with a newer library. No call ends the process or lets an exception out.
#ifndef ATTNKIT_ATTNKIT_H_
#define ATTNKIT_ATTNKIT_H_

// NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C.
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/// Arguments are checked before anything is written, and a handle that cannot be made is NULL.
typedef int32_t attnkit_status;
enum {
  ATTNKIT_OK = 0,
  ATTNKIT_INVALID_ARGUMENT = 1,
  ATTNKIT_UNSUPPORTED = 2,   // a valid request that this build or device cannot serve
  ATTNKIT_BAD_FILE = 3,      // missing, unreadable or malformed
  ATTNKIT_DEVICE_ERROR = 4,  // out of memory, or a failure that the driver reported
  ATTNKIT_INTERNAL_ERROR = 5
};

typedef int32_t attnkit_dtype;
enum { ATTNKIT_F32 = 0, ATTNKIT_BF16 = 1, ATTNKIT_F16 = 2 };

/// A device, a stream and a workspace. One thread uses it at a time.
typedef struct attnkit_context attnkit_context;
/// One attention layer's weights. Threads may share it.
typedef struct attnkit_layer attnkit_layer;
/// A layer's state for several sequences. One thread uses it at a time.
typedef struct attnkit_cache attnkit_cache;
/// Memory on a device.
typedef struct attnkit_buffer attnkit_buffer;

// Handles may be destroyed in any order, and destroying NULL does nothing.

/// "major.minor.patch".
const char* attnkit_version(void);
/// Why this thread's latest failed call failed. It lasts until the thread's next failure.
const char* attnkit_last_error(void);

/// `device` is "cpu", "cuda", "cuda:N" or "reference", or NULL for the fastest.
attnkit_status attnkit_context_create(const char* device, attnkit_context** context);
void attnkit_context_destroy(attnkit_context* context);
/// Such as "cuda:0"; it lives as long as the context. NULL for NULL.
const char* attnkit_context_device(const attnkit_context* context);
/// The cudaStream_t of later calls. The CPU ignores it.
attnkit_status attnkit_context_set_stream(attnkit_context* context, void* stream);
attnkit_status attnkit_context_synchronize(attnkit_context* context);

/// Loads layer `index` of a Hugging Face folder. `dtype` is that of its input and output.
attnkit_status attnkit_layer_load(attnkit_context* context, const char* folder, int32_t index,
                                  attnkit_dtype dtype, attnkit_layer** layer);
void attnkit_layer_destroy(attnkit_layer* layer);
/// Such as "gdn"; it lives as long as the layer. For NULL, these three give NULL or 0.
const char* attnkit_layer_kind(const attnkit_layer* layer);
int64_t attnkit_layer_hidden_size(const attnkit_layer* layer);
/// How many keys a token of a sparse MLA layer attends to; 0 for other layers.
int64_t attnkit_layer_top_k(const attnkit_layer* layer);

/// Empty state for `sequences` sequences of at most `tokens` tokens each.
attnkit_status attnkit_cache_create(attnkit_context* context, const attnkit_layer* layer,
                                    int64_t sequences, int64_t tokens, attnkit_cache** cache);
void attnkit_cache_destroy(attnkit_cache* cache);
/// How many tokens a sequence has had.
attnkit_status attnkit_cache_length(const attnkit_cache* cache, int64_t sequence, int64_t* length);
/// Starts a sequence afresh.
attnkit_status attnkit_cache_reset(attnkit_context* context, attnkit_cache* cache,
                                   int64_t sequence);

/// Runs the cache's layer. The next lengths[i] rows, which may be 0, continue sequence i.
///
/// `lengths` is on the host, with an entry for each of the cache's `sequences`. `input` and
/// `output` are contiguous [rows, hidden_size] on the context's device. So is `selection`, [rows,
/// top_k], or NULL: a sparse MLA layer with an indexer writes it, and one without reads it. The
/// workspace grows as needed. On a GPU the call returns before the work is done.
attnkit_status attnkit_forward(attnkit_context* context, attnkit_cache* cache,
                               const int64_t* lengths, int64_t sequences, const void* input,
                               void* output, int32_t* selection);

// For programs that do not manage the device's memory themselves.

/// Zero-filled.
attnkit_status attnkit_buffer_create(attnkit_context* context, size_t bytes,
                                     attnkit_buffer** buffer);
void attnkit_buffer_destroy(attnkit_buffer* buffer);
void* attnkit_buffer_data(const attnkit_buffer* buffer);
/// These copy `count` values between floats on the host and `dtype` on the device, and wait.
attnkit_status attnkit_upload(attnkit_context* context, void* to, attnkit_dtype dtype,
                              const float* from, int64_t count);
attnkit_status attnkit_download(attnkit_context* context, float* to, const void* from,
                                attnkit_dtype dtype, int64_t count);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming)

#endif  // ATTNKIT_ATTNKIT_H_
