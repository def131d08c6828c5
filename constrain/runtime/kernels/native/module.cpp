// The Python module.
#include "bindings.hpp"

#ifdef __GLIBC__
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

using namespace constrain::kernels;

Executor constrain::kernels::executor_for(const char* instructions, uintptr_t parallel_for) {
  require(parallel_for != 0, "parallel_for", "be the address of torch_parallel_for");
  for (const Kernels* kernels : usable_kernels()) {
    if (std::string(kernels->name) == instructions)
      return {kernels, reinterpret_cast<ParallelFor>(parallel_for), 1};
  }
  throw std::invalid_argument("instructions must be a set that this processor has");
}

NB_MODULE(_kernels, module) {
  module.def("instruction_sets", [] {
    nb::list names;
    for (const Kernels* kernels : usable_kernels()) names.append(kernels->name);
    return names;
  });
  module.def("total_weight",
             [](const nb::ndarray<const float, nb::c_contig, nb::device::cpu>& logits, float top) {
               static const Kernels* const fastest = usable_kernels().front();
               return fastest->total_weight(logits.data(), static_cast<Index>(logits.size()), top);
             });
  module.def("release_free_memory", [] {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
  });
  module.def("discard",
             []([[maybe_unused]] const nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu>& bytes) {
#ifdef __GLIBC__
               const Index page = sysconf(_SC_PAGESIZE), start = reinterpret_cast<Index>(bytes.data());
               const Index first = round_up(start, page),
                           end = (start + static_cast<Index>(bytes.size())) / page * page;
               if (first < end)
                 madvise(bytes.data() + (first - start), static_cast<size_t>(end - first), MADV_DONTNEED);
#endif
             });
  bind_processor(module);
  bind_graph(module);
}
