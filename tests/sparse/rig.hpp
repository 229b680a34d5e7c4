// Stages and runs the operations of sparse MLA. Whatever a call may not use is left as NaN, or as a
// wild table entry, and a call gets exactly the workspace that it asks for.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <type_traits>
#include <vector>

#include "attention/paging.hpp"
#include "attnkit/sparse_mla.hpp"
#include "support/targets.hpp"

namespace attnkit {
struct Step;
}

namespace attnkit::test {

constexpr DType kBF16 = DType::kBF16;
constexpr DType kF16 = DType::kF16;
constexpr DType kF32 = DType::kF32;
constexpr DType kF8 = DType::kF8E4M3;
constexpr DType kScaledF8 = DType::kU8;  // either cache, with its scales in the pool
constexpr int kLongContext = 131072;

enum class Layout : std::uint8_t {
  kPlain,
  kStrided,    // aligned, with gaps after every row and page
  kUnaligned,  // as odd as the operation allows
};

/// A second run that must give the bits of the first.
enum class Twin : std::uint8_t {
  kNone,
  kFar,      // H3: rows 2^25 bytes apart, and pools in use from slot 3,299,968 on
  kZeroed,   // H5: pools start as zeros
  kThreads,  // on 1 and on 7 threads; on a GPU it is a plain repeat
};

struct Setting {
  BatchShape batch;
  int page_size = 64;
  Layout layout = Layout::kPlain;
  Twin twin = Twin::kNone;
  bool gpu_only = false;
  bool graph = false;  // records the call and replays it
  bool cpu_only = false;
};

/// Prefills, decodes, drafts, an empty and a padding sequence, and rows that belong to none.
BatchShape mixed_batch();
/// `count` sequences of `tokens` new tokens, whose contexts differ and are at most `context`.
BatchShape decode_batch(int count, int context, int tokens = 1);
/// What only a GPU takes: a context that is too long, and pages outside the pool.
BatchShape flawed_batch();

struct Operation {
  std::function<std::size_t(Context&)> workspace_bytes;
  std::function<void(Context&)> launch;
};

template <class Args>
Operation operation(std::type_identity_t<void (*)(Context&, const Batch&, const Args&)> call,
                    const Batch& batch, const Args& args) {
  return {[=](Context& context) { return ops::workspace_bytes(context, batch, args); },
          [=](Context& context) { call(context, batch, args); }};
}

template <class Args>
Operation operation(std::type_identity_t<void (*)(Context&, const Args&)> call, const Args& args) {
  return {[=](Context& context) { return ops::workspace_bytes(context, args); },
          [=](Context& context) { call(context, args); }};
}

/// For those that are not public.
Operation operation(const std::function<void(Step&)>& body);

class Rig {
 public:
  Rig(Context& context, const Setting& setting, bool is_twin = false);
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  ~Rig();

  /// The same setting on the reference, with padding for the sequences that only a GPU takes.
  Rig for_reference() const;
  Context& context() const { return context_; }
  const Setting& setting() const { return setting_; }
  /// A twin's results need no check of their own.
  bool is_twin() const { return is_twin_; }
  bool on_gpu() const { return context_.device().kind == DeviceKind::kCuda; }

  /// Gives the batch pages for all of each context, or only for its new tokens.
  void stage_pages(bool whole_context = true);
  std::int64_t slot(int sequence, int position) const { return pages_.slot(sequence, position); }
  /// Calls visit(page, first, count) for each run of a context's tokens within a page.
  void for_each_run(const std::function<void(int, int, int)>& visit) const;
  /// A batch in which each of these rows is a sequence of its own.
  Batch stage_decodes(const std::vector<LiveRow>& rows);

  /// Under the setting's layout.
  Tensor allocate(const std::string& name, DType dtype, const Dims& shape);
  /// [rows, ...] with normal values in the batch's live rows.
  Tensor activations(const std::string& name, DType dtype, const Dims& shape, double deviation = 1);
  Tensor weights(const std::string& name, const Array& values);
  Tensor latent_pool(DType dtype, int row);
  Tensor index_pool(DType dtype, int dim);

  /// Uploads, points `moved` and `tensors` at the device, runs what `bind` then gives, and brings
  /// `written` back. Fails if anything else changed.
  void run(Batch* moved, const std::vector<Tensor*>& tensors, const std::vector<Tensor>& written,
           const std::function<Operation()>& bind);
  /// What the first run wrote, if the setting has a twin.
  const std::vector<std::byte>& results() const { return results_; }

  Random random{5};
  Staging staging;
  Batch batch;
  std::vector<LiveRow> live;
  std::size_t spare_workspace = 0;

 private:
  // A staged tensor whose first axis is spread out on the device.
  struct FarBlock {
    Tensor near;  // [entries, bytes]
    Tensor far;
    std::int64_t first;
  };

  Tensor pool(const std::string& name, DType dtype, const Dims& shape, int misalignment);
  void send_far(const Tensor& staged, bool is_pool);
  void copy_far_blocks(bool back);
  void shift_pages(int by) const;
  Tensor on_device(const Tensor& view) const;
  void launch(const Operation& operation);

  Context& context_;
  Setting setting_;
  bool is_twin_;
  Pages pages_;
  std::vector<Buffer> far_buffers_;
  Tensor far_rows_;  // what is still free of each row
  std::vector<FarBlock> far_blocks_;
  std::vector<std::byte> results_;
};

/// Registers `suite`.name/target on each target that the setting is for.
void register_case(const char* suite, const std::string& name, const Setting& setting,
                   const std::function<void(Rig&)>& body);

template <class Case>
bool register_cases(const char* suite, void (*body)(Rig&, const Case&),
                    const std::vector<Case>& cases) {
  for (const Case& c : cases) {
    register_case(suite, c.name, c.setting, [=](Rig& rig) { body(rig, c); });
  }
  return true;
}

/// The parts of quantised pools, each [pages, page_size, values].
struct PoolParts {
  Tensor codes;
  Tensor scales;
  Tensor rotary;
};

PoolParts split_latent_pool(const Tensor& pool);
PoolParts split_index_pool(const Tensor& pool);

/// Normal values in every context of the rig's batch. Each block of a kScaledF8 row has a scale
/// near its entry of `block_sizes`, which is a power of two unless `odd_scales`.
ops::LatentCache stage_latent_cache(Rig& rig, DType dtype, int row, bool odd_scales = false,
                                    const std::vector<double>& block_sizes = {1, 1, 1, 1});

template <class T>
T* data_of(const Tensor& tensor) {
  return static_cast<T*>(tensor.data());
}

/// At most `count` of the rows, spread from the first to the last.
std::vector<LiveRow> sample(const std::vector<LiveRow>& rows, double count);
Array gather_rows(const Tensor& tensor, const std::vector<LiveRow>& rows);

}  // namespace attnkit::test
