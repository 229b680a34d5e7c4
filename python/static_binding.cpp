// The manager keeps the GIL, as every step calls back into Python.
#include "static_binding.hpp"

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "attnkit/attnkit.hpp"
#include "gil.hpp"
#include "io/checkpoint_state.hpp"
#include "layers/model_config.hpp"
#include "layers/staged_step.hpp"

namespace attnkit {
namespace {

namespace nb = nanobind;

using Numbers = std::vector<std::int64_t>;
using LayerShapes = std::vector<std::tuple<int, std::int64_t, std::optional<std::int64_t>>>;
using Named = std::vector<std::pair<std::string, Tensor>>;
using Result = std::tuple<Numbers, int, std::int64_t>;
// Steps travel as their lengths, which the package has objects for.
using OnStep = std::function<void(std::int64_t length)>;
using OnToken = std::function<bool(Token)>;

RopeLayout layout_of(bool interleaved) {
  return interleaved ? RopeLayout::kInterleaved : RopeLayout::kHalfSplit;
}

Named pairs_of(const std::vector<NamedTensor>& tensors) {
  Named pairs;
  for (const NamedTensor& named : tensors) pairs.emplace_back(named.name, named.tensor);
  return pairs;
}

StepFunction by_length(const OnStep& model) {
  return [&model](const StaticStep& step) { model(step.length); };
}

Result result_of(const Generation& generation) {
  return {generation.tokens, static_cast<int>(generation.reason), generation.steps};
}

std::vector<std::string> layer_prefixes(const Checkpoint& checkpoint, int index) {
  return in_layer(index, [&] {
    const auto blueprint = ModelConfig(config_of(checkpoint)).blueprint(index);
    return tensor_prefixes(index, blueprint->weight_table());
  });
}

// The file of each tensor whose name has one of the prefixes.
nb::list files_with(const Checkpoint& checkpoint, const std::vector<std::string>& prefixes) {
  nb::list files;
  for (const std::string& name : checkpoint.tensor_names()) {
    for (const std::string& prefix : prefixes) {
      if (!name.starts_with(prefix)) continue;
      files.append(
          nb::bytes(detail::CheckpointState::of(checkpoint).source->file_of(name).c_str()));
    }
  }
  return files;
}

void bind_checkpoint(nb::module_& module) {
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def_static("open",
                  [](const nb::bytes& folder) {
                    return Checkpoint::open(std::string(folder.c_str(), folder.size()));
                  })
      .def_static("from_memory", &Checkpoint::from_memory)
      .def("tensor_prefixes", layer_prefixes)
      .def("files_with", files_with)
      .def_prop_ro("hidden_size", [](const Checkpoint& self) {
        return describe_layers(self).front().hidden_size;
      });

  nb::class_<StaticModel>(module, "StaticModel")
      .def_static("describe", describe_static_model)
      .def_rw("vocab_size", &StaticModel::vocab_size)
      .def_prop_rw(
          "layers",
          [](const StaticModel& self) {
            LayerShapes shapes;
            for (const auto& [index, heads, window] : self.layers) {
              shapes.emplace_back(index, heads, window);
            }
            return shapes;
          },
          [](StaticModel& self, const LayerShapes& shapes) {
            self.layers.clear();
            for (const auto& [index, heads, window] : shapes) {
              self.layers.push_back({index, heads, window});
            }
          });
}

void bind_layer(nb::module_& module) {
  nb::class_<StaticLayer>(module, "StaticLayer")
      .def_static("load",
                  [](Context& context, const Checkpoint& checkpoint, int index,
                     std::string_view dtype, bool interleaved_weights, bool interleaved,
                     bool norm_after_rope, bool masked_softmax) {
                    const python::ReleasedGil released;
                    return StaticLayer::load(
                        context, checkpoint, index,
                        {parse_dtype(dtype), layout_of(interleaved_weights), layout_of(interleaved),
                         norm_after_rope, masked_softmax});
                  })
      .def_prop_ro("device", [](const StaticLayer& self) { return to_string(self.device()); })
      .def("step", [](const StaticLayer& self, Context& context, const Tensor& input,
                      const std::vector<std::optional<Tensor>>& io, const Tensor& output) {
        const python::ReleasedGil released;
        const auto at = [&](std::size_t index) { return io.at(index).value_or(Tensor()); };
        step_from_host(context, self, input, {at(0), at(1), at(2), at(3), at(4), at(5), at(6)},
                       output);
      });
}

void make_manager(StaticManager* self, const StaticModel& model, const Numbers& step_lengths,
                  const Numbers& cache_lengths, std::int64_t batch, bool ring, bool evict,
                  bool split_heads, bool transposed_keys, bool last_logits_only, bool interleaved,
                  std::string_view dtype, std::string_view cache_dtype, std::string_view mask_dtype,
                  double mask_visible, double mask_hidden) {
  new (self)
      StaticManager(model, {step_lengths, cache_lengths, batch,
                            ring ? CacheStyle::kSmartMask : CacheStyle::kShiftPointer, evict,
                            split_heads, transposed_keys, last_logits_only, layout_of(interleaved),
                            parse_dtype(cache_dtype), parse_dtype(mask_dtype), parse_dtype(dtype),
                            parse_dtype(dtype), mask_visible, mask_hidden});
}

void bind_manager(nb::module_& module) {
  nb::class_<NgramPool>(module, "NgramPool")
      .def(nb::init<std::int64_t, std::int64_t, std::int64_t>())
      .def("add", [](NgramPool& self, const Numbers& text) { self.add(text); })
      .def("continuations", [](const NgramPool& self, Token token) {
        const std::span<const Token> tokens = self.continuations(token);
        return Numbers(tokens.begin(), tokens.end());
      });

  using Manager = StaticManager;
  nb::class_<Manager>(module, "StaticManager")
      .def("__init__", make_manager)
      .def_prop_ro("position", &Manager::position)
      .def_prop_ro("room", &Manager::room)
      .def("reset", &Manager::reset)
      .def("inputs", [](const Manager& self,
                        std::int64_t length) { return pairs_of(self.step(length).inputs); })
      .def("outputs", [](const Manager& self,
                         std::int64_t length) { return pairs_of(self.step(length).outputs); })
      .def("layer",
           [](const Manager& self, std::int64_t length, std::size_t number) {
             const StaticLayerIo& io = self.step(length).layers.at(number);
             return std::vector{io.cos,    io.sin,      io.mask,      io.keys,
                                io.values, io.new_keys, io.new_values};
           })
      .def("prepare", [](Manager& self, std::int64_t rows) { return self.prepare(rows).length; })
      .def("prepare_links",
           [](Manager& self, const Numbers& offsets, const Numbers& sees) {
             return self.prepare(RowLinks{offsets, {sees.begin(), sees.end()}}).length;
           })
      .def("commit", &Manager::commit)
      .def("prefill",
           [](Manager& self, const OnStep& model, const Numbers& tokens,
              const std::function<void(Tensor)>& on_logits) {
             self.prefill(by_length(model), tokens, on_logits);
           })
      .def("decode",
           [](Manager& self, const OnStep& model, Token token, std::int64_t max_tokens,
              const Numbers& stop_tokens, const OnToken& on_token) {
             return result_of(
                 self.decode(by_length(model), token, {max_tokens, stop_tokens, on_token}));
           })
      .def("sample",
           [](Manager& self, const OnStep& model, Token token, std::int64_t max_tokens,
              const Numbers& stop_tokens, const OnToken& on_token,
              const std::function<Token(Tensor)>& sampler) {
             return result_of(self.decode(by_length(model), token,
                                          {max_tokens, stop_tokens, on_token}, sampler));
           })
      .def("decode_lookahead", [](Manager& self, const OnStep& model, Token token,
                                  std::int64_t max_tokens, const Numbers& stop_tokens,
                                  const OnToken& on_token, NgramPool& pool, std::int64_t window) {
        return result_of(self.decode_lookahead(by_length(model), token,
                                               {max_tokens, stop_tokens, on_token}, pool, window));
      });
}

}  // namespace

void bind_static(nb::module_& module) {
  bind_checkpoint(module);
  bind_layer(module);
  bind_manager(module);
}

}  // namespace attnkit
