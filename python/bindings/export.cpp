#include <nanobind/stl/filesystem.h>

#include "nybble/models/quantized_export.h"
#include "python/bindings/bindings.h"

namespace nybble::python {
namespace {

void construct(QuantizedExport* self, const std::filesystem::path& folder, std::string_view format) {
  new (self) QuantizedExport(folder, parse_quantized_format(format, "format"));
}

nb::list list_parts(const QuantizedExport& source) {
  nb::list parts;
  for (const ExportPart& part : source.parts()) {
    nb::list tensors;
    for (const ExportedTensor& tensor : part.tensors) {
      tensors.append(nb::make_tuple(to_text(tensor.name), tensor.dtype, tensor.shape, tensor.bytes));
    }
    parts.append(tensors);
  }
  return parts;
}

void produce(const QuantizedExport& source, size_t part, nb::handle sink) {
  const nb::gil_scoped_release release;
  source.produce(source.parts().at(part), [sink](const std::string& name, std::span<const std::byte> bytes) {
    const nb::gil_scoped_acquire acquire;
    sink(to_text(name), nb::bytes(bytes.data(), bytes.size()));
  });
}

}  // namespace

void bind_export(nb::module_& module) {
  nb::class_<QuantizedExport>(module, "QuantizedExport")
      .def("__init__", construct, nb::call_guard<nb::gil_scoped_release>())
      .def("parts", list_parts)
      .def("produce", produce)
      .def_prop_ro("warnings", [](const QuantizedExport& source) { return to_texts(source.warnings()); });
}

}  // namespace nybble::python
