// A MegEngine custom op that calls the runner (codegen/runner.py) on MegEngine's own
// buffers, in the order of its device queue. bridge.py builds this file and writes `Header`.
#include <algorithm>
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

struct Form {
    int64_t dtype;  // an index into DTYPES
    int64_t ndim;   // FULL_SIZE: the shape of the input `shape_source`
    int64_t axis, per_channel, fixed;  // every other axis has one element

    size_t count(size_t channels) const { return per_channel * channels + fixed; }
};
constexpr int64_t FULL_SIZE = -1;
const char* const DTYPES[] = {"float32", "float16", "bfloat16", "int32"};

// All that stays the same from call to call. It is followed by a Form for each input and output.
struct Header {
    Entry runner;
    void* table;
    int64_t reads;         // the inputs that the runner gets; any others only tell the shape
    int64_t shape_source;  // the input that has the full shape
    int64_t mark;          // the input whose two elements mean an empty batch: see padding.py
    int64_t traced_channels, is_channels_last;  // the former is zero outside a trace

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

Shape shape_of(const Form& form, const Shape& full, size_t channels) {
    if (form.ndim == FULL_SIZE) return full;
    vector<size_t> sizes(form.ndim, 1);
    sizes[form.axis] = form.count(channels);
    return Shape(sizes);
}

// A traced call meets shapes that Python never saw, so the sizes are checked here.
void infer_shapes(const vector<Shape>& inputs, const Param& param, vector<Shape>& outputs) {
    const Header& header = header_of(param);
    const Shape full = inputs[header.shape_source];
    const Form* form = header.forms();
    bool fits = full.ndim() >= 2 && full.ndim() <= MAX_NDIM;
    const size_t channels = fits ? full[header.is_channels_last ? full.ndim() - 1 : 1] : 0;
    fits &= !header.traced_channels || channels == size_t(header.traced_channels);
    for (const Shape& input : inputs) {
        if (form->ndim == FULL_SIZE)
            fits &= input == full;
        else if (form - header.forms() != header.mark)
            fits &= count(input) == form->count(channels);
        ++form;
    }
    if (!fits)
        throw std::invalid_argument(
                "mge_syncbn: this op was traced for " + std::to_string(header.traced_channels) +
                " channels, and the shapes of its inputs no longer fit that or each other");
    for (Shape& output : outputs) output = shape_of(*form++, full, channels);
}

std::function<void()> bound_call(
        const vector<Tensor>& inputs, const Param& param, vector<Tensor>& outputs, void* stream) {
    const Header& header = header_of(param);
    const Shape full = inputs[header.shape_source].shape();
    vector<int64_t> arguments(MAX_NDIM, 1);
    const auto shape = arguments.begin();
    for (size_t axis = 0; axis < full.ndim(); ++axis) shape[axis] = full[axis];
    if (header.mark >= 0 && inputs[header.mark].size() > 1) shape[0] = 0;
    if (header.is_channels_last)
        std::rotate(shape + 1, shape + full.ndim() - 1, shape + full.ndim());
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
