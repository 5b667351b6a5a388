// A MegEngine custom op that calls the runner (codegen/runner.py) on MegEngine's own
// buffers, in the order of its device queue. bridge.py builds this file and writes `Header`.
#include <algorithm>
#include <array>
#include <functional>
#include <future>
#include <memory>
#include <stdexcept>

#include "megbrain/custom/custom.h"

// The wheel exports these, but its headers for them need files that it does not ship.
struct CUstream_st;
namespace mgb {
struct CpuCompNode {
    struct CpuDispatchableBase {
        void add_callback(std::function<void()>&&);
    };
};
}  // namespace mgb
namespace custom {
CUstream_st* get_cuda_stream(Device);
template <typename Builtin, typename Custom>
Builtin to_builtin(const Custom& custom) {
    return *reinterpret_cast<const Builtin*>(custom.impl());
}
}  // namespace custom

namespace {
using namespace custom;
using std::vector;
using Entry = int32_t (*)(void** buffers, const int64_t* arguments, void* stream, void* context);
constexpr int MAX_NDIM = 5;
constexpr size_t WORTH_WAITING_FOR = 1 << 16;  // elements

// The sizes of `AXES` in ir/extents.py. An extent has a bit for each.
using Sizes = std::array<size_t, MAX_NDIM + 1>;

struct Form {
    int64_t dtype;  // an index into DTYPES
    int64_t ndim;   // FULL_SIZE: the shape of the input `shape_source`
    int64_t extents[MAX_NDIM];
    int64_t values, scalars;  // the span that its first axis holds

    size_t size(int axis, const Sizes& sizes) const {
        size_t product = 1;
        for (size_t bit = 0; bit < sizes.size(); ++bit)
            if (extents[axis] >> bit & 1) product *= sizes[bit];
        return axis ? product : product * values + scalars;
    }
};
constexpr int64_t FULL_SIZE = -1;
const char* const DTYPES[] = {"float32", "float16", "bfloat16", "int32", "uint8"};

// All that stays the same from call to call. It is followed by a Form for each input and output.
struct Header {
    Entry runner;
    void* table;
    int64_t reads;         // the inputs that the runner gets; any others only tell the shape
    int64_t shape_source;  // the input that has the full shape
    int64_t mark;          // the input whose two elements mean an empty batch: see padding.py
    int64_t traced_channels, is_channels_last;  // the former is zero outside a trace
    int64_t groups;

    const Form* forms() const { return reinterpret_cast<const Form*>(this + 1); }
};

// The parameter: a Header's address, then the address and count of the arguments after the shape.
const vector<int64_t>& words(const Param& param) { return param["call"].as<vector<int64_t>>(); }
const Header& header_of(const Param& param) {
    return *reinterpret_cast<const Header*>(words(param)[0]);
}

void infer_devices(const vector<Device>& inputs, const Param&, vector<Device>& outputs) {
    std::fill(outputs.begin(), outputs.end(), inputs[0]);
}

void infer_dtypes(const vector<DType>& inputs, const Param& param, vector<DType>& outputs) {
    static const vector<DType> dtypes(std::begin(DTYPES), std::end(DTYPES));
    const Form* form = header_of(param).forms() + inputs.size();
    for (DType& output : outputs) output = dtypes[form++->dtype];
}

size_t count(const Shape& shape) {
    size_t product = 1;
    for (size_t axis = 0; axis < shape.ndim(); ++axis) product *= shape[axis];
    return product;
}

Shape shape_of(const Form& form, const Shape& full, const Sizes& sizes) {
    if (form.ndim == FULL_SIZE) return full;
    vector<size_t> shape;
    for (int axis = 0; axis < form.ndim; ++axis) shape.push_back(form.size(axis, sizes));
    return Shape(shape);
}

// With the channels second, and padded with ones.
vector<int64_t> kernel_shape(const Header& header, const Shape& full) {
    vector<int64_t> shape(MAX_NDIM, 1);
    for (size_t axis = 0; axis < full.ndim(); ++axis) shape[axis] = full[axis];
    const auto first = shape.begin();
    if (header.is_channels_last) std::rotate(first + 1, first + full.ndim() - 1, first + full.ndim());
    return shape;
}

// A traced call meets shapes that Python never saw, so the sizes are checked here.
void infer_shapes(const vector<Shape>& inputs, const Param& param, vector<Shape>& outputs) {
    const Header& header = header_of(param);
    const Shape full = inputs[header.shape_source];
    const Form* form = header.forms();
    bool fits = full.ndim() >= 2 && full.ndim() <= MAX_NDIM;
    const auto shape = fits ? kernel_shape(header, full) : vector<int64_t>(MAX_NDIM);
    fits &= !header.traced_channels || shape[1] == header.traced_channels;
    Sizes sizes{size_t(shape[0]), size_t(header.groups), size_t(shape[1] / header.groups)};
    std::copy(shape.begin() + 2, shape.end(), sizes.begin() + 3);
    for (const Shape& input : inputs) {
        if (form->ndim == FULL_SIZE)
            fits &= input == full;
        else if (form - header.forms() != header.mark)
            fits &= count(input) == form->size(0, sizes);
        ++form;
    }
    if (!fits)
        throw std::invalid_argument(
                "mge_syncbn: this op was traced for " + std::to_string(header.traced_channels) +
                " channels, and the shapes of its inputs no longer fit that or each other");
    for (Shape& output : outputs) output = shape_of(*form++, full, sizes);
}

std::function<void()> bound_call(
        const vector<Tensor>& inputs, const Param& param, vector<Tensor>& outputs, void* stream) {
    const Header& header = header_of(param);
    vector<int64_t> arguments = kernel_shape(header, inputs[header.shape_source].shape());
    if (header.mark >= 0 && inputs[header.mark].size() > 1) arguments[0] = 0;
    const auto settings = reinterpret_cast<const int64_t*>(words(param)[1]);
    arguments.insert(arguments.end(), settings, settings + words(param)[2]);

    vector<void*> buffers;
    const auto add = [&](const Tensor& tensor) {
        buffers.push_back(tensor.size() ? tensor.data() : nullptr);
    };
    std::for_each(inputs.begin(), inputs.begin() + header.reads, add);
    std::for_each(outputs.begin(), outputs.end(), add);
    return [&header, buffers, arguments, stream]() mutable {
        const auto status = header.runner(buffers.data(), arguments.data(), stream, header.table);
        if (status)
            throw std::runtime_error(
                    status > 0 ? "mge_syncbn: a kernel launch failed with CUDA error " +
                                         std::to_string(status)
                               : "mge_syncbn: no memory for a kernel's scratch space");
    };
}

// A custom op runs on the interpreter's thread, ahead of the CPU's queue, so it must join that
// queue. Buffers are freed through the same queue, which keeps the pointers valid.
void run_on_cpu(const vector<Tensor>& inputs, const Param& param, vector<Tensor>& outputs) {
    const auto queue = to_builtin<mgb::CpuCompNode::CpuDispatchableBase*>(outputs[0].device());
    const auto started = std::make_shared<std::promise<void>>();
    queue->add_callback([started, run = bound_call(inputs, param, outputs, nullptr)] {
        started->set_value();
        run();
    });
    // Further ahead, the interpreter would allocate new pages while the queue has old ones to free.
    if (inputs[header_of(param).shape_source].size() >= WORTH_WAITING_FOR)
        started->get_future().wait_for(std::chrono::seconds(1));
}

void run_on_gpu(const vector<Tensor>& inputs, const Param& param, vector<Tensor>& outputs) {
    bound_call(inputs, param, outputs, get_cuda_stream(outputs[0].device()))();
}
}  // namespace

// An op has a fixed number of inputs and outputs, so there is one for each list of dtypes.
extern "C" void define_op(const char* name, const char* const* dtypes, int inputs, int outputs) {
    CustomOp& op = *op_insert(name, CUSTOM_OP_VERSION);
    for (int k = 0; k < inputs; ++k)
        op.add_input("in" + std::to_string(k), {std::string(*dtypes++)});
    for (int k = 0; k < outputs; ++k)
        op.add_output("out" + std::to_string(k), {std::string(*dtypes++)});
    op.add_param("call", vector<int64_t>{0})
            .set_device_infer(infer_devices)
            .set_dtype_infer(infer_dtypes)
            .set_shape_infer(infer_shapes)
            .set_compute("x86", run_on_cpu)
            .set_compute("cuda", run_on_gpu);
}
