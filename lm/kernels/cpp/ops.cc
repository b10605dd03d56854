// The kernels as TensorFlow ops, through its C interface. kernels/native.py calls them.
//
// The build defines VARIANT, which ends each op's name, so that one process can load several builds.
#include <stdexcept>
#include <string>

#include "lstm.h"
#include "softmax.h"
#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"

namespace {

using Shape = std::vector<Index>;

Index size_of(const Shape& shape) {
  Index size = 1;
  for (Index each : shape) size *= each;
  return size;
}

// One run of an op. It throws what goes wrong, and holds its tensors until it ends.
class Call {
 public:
  Call(TF_OpKernelContext* context, TF_Status* status) : context_(context), status_(status) {}
  ~Call() {
    for (TF_Tensor* each : held_) TF_DeleteTensor(each);
  }

  Shape shape(int i, int rank) {
    TF_Tensor* tensor = fetch(i);
    require(TF_NumDims(tensor) == rank, "An input has the wrong rank.");
    Shape dims;
    for (int axis = 0; axis < rank; ++axis) dims.push_back(TF_Dim(tensor, axis));
    return dims;
  }

  // An `optional` one may be empty, and is then null.
  template <class T = float>
  T* input(int i, Index size, bool optional = false) {
    TF_Tensor* tensor = fetch(i);
    if (optional && !TF_TensorElementCount(tensor)) return nullptr;
    require(size > 0 && TF_TensorElementCount(tensor) == size, "An input has the wrong size.");
    return static_cast<T*>(TF_TensorData(tensor));
  }

  float* output(int i, const Shape& dims) {
    return data(TF_AllocateOutput(context_, i, TF_FLOAT, dims.data(), dims.size(), 4 * size_of(dims), status_));
  }

  // It takes the memory of that input if nothing else reads it. Then `taken` is true.
  float* output_over(int input, int i, const Shape& dims, bool& taken) {
    int which = -1;
    float* memory = data(TF_ForwardInputOrAllocateOutput(context_, &input, 1, i, dims.data(), dims.size(), &which, status_));
    taken = which >= 0;
    return memory;
  }

  float* operator()(Index vectors) {
    const Index size = vectors * LANES;
    TF_AllocatorAttributes on_host{TF_ALLOCATOR_ATTRIBUTES_STRUCT_SIZE, true};
    return data(TF_AllocateTemp(context_, TF_FLOAT, &size, 1, &on_host, status_));
  }

  void require(bool holds, const char* message) {
    if (holds) return;
    TF_SetStatus(status_, TF_INVALID_ARGUMENT, message);
    throw std::runtime_error(message);
  }

 private:
  TF_OpKernelContext* const context_;
  TF_Status* const status_;
  std::vector<TF_Tensor*> held_;

  TF_Tensor* hold(TF_Tensor* tensor) {
    if (TF_GetCode(status_) != TF_OK) throw std::runtime_error(TF_Message(status_));
    return held_.emplace_back(tensor);
  }
  float* data(TF_Tensor* tensor) { return static_cast<float*>(TF_TensorData(hold(tensor))); }
  TF_Tensor* fetch(int i) {
    TF_Tensor* tensor = nullptr;
    TF_GetInput(context_, i, &tensor, status_);
    return hold(tensor);
  }
};

struct Options {
  std::int32_t threads;
  TF_Bool bfloat16;
};

template <template <bool> class Kernel, class... Arguments>
void run(Call& call, const Options& options, const Arguments&... arguments) {
  const Allocate allocate = std::ref(call);
  if (!options.bfloat16) return in_a_team(options.threads, Kernel<false>(allocate, options.threads, arguments...));
  call.require(may_use_the_cpu(), "The system does not let this process use AMX.");
  const Kernel<true> kernel(allocate, options.threads, arguments...);
  in_a_team(options.threads, [&](Member& me) {
    [[maybe_unused]] TileRegisters registers;
    kernel(me);
  });
}

// Both of the layer's ops begin with these inputs.
#define LAYER_INPUTS \
  "x: float", "kernel: float", "recurrent: float", "first_h: float", "first_c: float", "keep: float", "candidate_mask: float"

Layer layer_of(Call& call) {
  const Shape x = call.shape(0, 3);
  const Index rows = x[1], tokens = x[0] * rows, width = x[2], units = call.shape(2, 2)[0];
  float* mask = call.input(6, tokens * units, true);
  return {x[0], rows, units,
          {call.input(0, tokens * width), tokens, width},
          {call.input(1, width * 4 * units), width, units, 4},
          {call.input(2, units * 4 * units), units, units, 4},
          {call.input(3, rows * units), rows, units},
          {call.input(4, rows * units), rows, units},
          call.input(5, tokens, true),
          {mask, mask ? tokens : 0, units},
          {nullptr, tokens, units},
          {nullptr, tokens, units},
          Matrix::padded(tokens, 4 * LANES * ceil_div(units, LANES))};
}

void forward(Call& call, const Options& options) {
  Layer a = layer_of(call);
  a.h.data = call.output(0, {a.time, a.rows, a.units});
  a.c.data = call.output(1, {a.time, a.rows, a.units});
  a.gates.data = call.output(2, {a.gates.rows, a.gates.stride});
  run<Forward>(call, options, a, Matrix{call.input(7, 4 * a.units), 1, a.units, 4});
}

void backward(Call& call, const Options& options) {
  Layer a = layer_of(call);
  Gradients d{a.h, a.gates, a.x, a.kernel, a.recurrent, {nullptr, 1, a.units, 4}};
  bool in_place;
  d.z.data = call.output_over(9, 4, {d.z.rows, d.z.stride}, in_place);
  a.h.data = call.input(7, a.h.rows * a.units);
  a.c.data = call.input(8, a.h.rows * a.units);
  a.gates.data = in_place ? d.z.data : call.input(9, d.z.rows * d.z.stride);
  d.h.data = call.input(10, a.h.rows * a.units);
  d.x.data = call.output(0, {a.time, a.rows, a.x.width});
  d.kernel.data = call.output(1, {a.x.width, 4 * a.units});
  d.recurrent.data = call.output(2, {a.units, 4 * a.units});
  d.bias.data = call.output(3, {4 * a.units});
  run<Backward>(call, options, a, d);
}

void softmax(Call& call, const Options& options) {
  const Shape hidden = call.shape(0, 2);
  const Index tokens = hidden[0], width = hidden[1], words = call.shape(1, 2)[0], sampled = call.shape(5, 1)[0];
  auto ids = [&](int i, Index count) {
    const auto* all = call.input<std::int32_t>(i, count, !count);
    call.require(std::all_of(all, all + count, [&](Index id) { return 0 <= id && id < words; }), "An id is out of range.");
    return all;
  };
  run<Softmax>(call, options,
               Head{{call.input(0, tokens * width), tokens, width},
                    {call.input(1, words * width), words, width},
                    {call.input(2, words), 1, words},
                    ids(3, tokens), call.input(4, tokens),
                    sampled, ids(5, sampled), call.input(6, sampled, !sampled),
                    call.output(0, {tokens}),
                    {call.output(1, hidden), tokens, width},
                    {call.output(2, {words, width}), words, width},
                    {call.output(3, {words}), 1, words}});
}

void* create(TF_OpKernelConstruction* construction) {
  auto* options = new Options{};
  TF_Status* status = TF_NewStatus();  // The op's definition guarantees both.
  TF_OpKernelConstruction_GetAttrInt32(construction, "threads", &options->threads, status);
  TF_OpKernelConstruction_GetAttrBool(construction, "in_bfloat16", &options->bfloat16, status);
  TF_DeleteStatus(status);
  return options;
}

template <void (*OP)(Call&, const Options&)>
void compute(void* options, TF_OpKernelContext* context) {
  TF_Status* status = TF_NewStatus();
  try {
    Call call(context, status);
    OP(call, *static_cast<Options*>(options));
  } catch (const std::exception& error) {
    if (TF_GetCode(status) == TF_OK) TF_SetStatus(status, TF_INTERNAL, error.what());
    TF_OpKernelContext_Failure(context, status);
  }
  TF_DeleteStatus(status);
}

template <void (*OP)(Call&, const Options&)>
bool define(const char* name, std::vector<const char*> inputs, std::vector<const char*> outputs) {
  TF_Status* status = TF_NewStatus();
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder(name);
  for (auto each : inputs) TF_OpDefinitionBuilderAddInput(op, each);
  for (auto each : outputs) TF_OpDefinitionBuilderAddOutput(op, each);
  TF_OpDefinitionBuilderAddAttr(op, "threads: int >= 1");
  TF_OpDefinitionBuilderAddAttr(op, "in_bfloat16: bool");
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, TF_ShapeInferenceContextSetUnknownShape);
  TF_RegisterOpDefinition(op, status);
  auto destroy = [](void* options) { delete static_cast<Options*>(options); };
  TF_RegisterKernelBuilder(name, TF_NewKernelBuilder(name, "CPU", create, compute<OP>, destroy), status);
  TF_DeleteStatus(status);
  return true;
}

[[maybe_unused]] const bool DEFINED[] = {
    define<forward>("LmForward" VARIANT, {LAYER_INPUTS, "bias: float"}, {"h: float", "c: float", "gates: float"}),
    define<backward>("LmBackward" VARIANT, {LAYER_INPUTS, "h: float", "c: float", "gates: float", "d_h: float"},
                     {"d_x: float", "d_kernel: float", "d_recurrent: float", "d_bias: float", "d_z: float"}),
    define<softmax>("LmSoftmax" VARIANT,
                    {"hidden: float", "table: float", "bias: float", "targets: int32", "weights: float",
                     "negatives: int32", "log_q: float"},
                    {"losses: float", "d_hidden: float", "d_table: float", "d_bias: float"}),
};

}  // namespace
