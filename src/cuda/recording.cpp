#include "cuda/recording.hpp"

#include "cuda/device.hpp"
#include "cuda/status.hpp"

namespace attnkit::cuda {
namespace {

using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;
using ExecutableGraph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "create an event");
  return Event(event);
}

Graph capture(cudaStream_t stream, const std::function<void(void*)>& work) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "begin a capture");
  cudaGraph_t graph = nullptr;
  try {
    work(stream);
  } catch (...) {
    // A capture left open would make this thread's later allocations fail.
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    cudaGetLastError();
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph), "capture a graph");
  return Graph(graph);
}

class GraphRecording final : public Recording {
 public:
  GraphRecording(int index, const std::function<void(void*)>& work) : index_(index) {
    cudaGraphExec_t graph = nullptr;
    check(cudaGraphInstantiate(&graph, capture(stream_.get(), work).get()), "instantiate a graph");
    graph_.reset(graph);
  }

  double replay() override {
    const DeviceGuard guard(index_);
    check(cudaEventRecord(start_.get(), stream_.get()), "record an event");
    check(cudaGraphLaunch(graph_.get(), stream_.get()), "launch a graph");
    check(cudaEventRecord(stop_.get(), stream_.get()), "record an event");
    check(cudaEventSynchronize(stop_.get()), "run a graph");
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get()), "time a graph");
    return 1e3 * milliseconds;
  }

 private:
  int index_;
  Stream stream_ = make_stream(cudaStreamDefault);  // follows earlier work on the default stream
  Event start_ = make_event();
  Event stop_ = make_event();
  ExecutableGraph graph_;
};

}  // namespace

std::unique_ptr<Recording> record_graph(int index, const std::function<void(void*)>& work) {
  const DeviceGuard guard(index);
  return std::make_unique<GraphRecording>(index, work);
}

}  // namespace attnkit::cuda
