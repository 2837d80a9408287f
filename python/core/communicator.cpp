#include "communicator.hpp"

#include <utility>
#include <vector>

#include "array_call.hpp"
#include "handle.hpp"
#include "shoal/init.hpp"
#include "shoal/status.hpp"

namespace shoal::python {
namespace {

struct CommunicatorObject {
  PyObject base;
  Communicator comm;
  PendingOutputs outputs;
  int rank;
  int size;
};

struct AsyncCallsObject {
  PyObject base;
  PyObject* communicator;
};

PyTypeObject* communicator_class = nullptr;
PyTypeObject* async_calls_class = nullptr;

CommunicatorObject& object_of(PyObject* self) {
  return *reinterpret_cast<CommunicatorObject*>(self);
}
const Communicator& comm_of(PyObject* self) { return object_of(self).comm; }
PyObject*& owner_of(PyObject* calls) {
  return reinterpret_cast<AsyncCallsObject*>(calls)->communicator;
}

PyObject* wrap(Communicator comm) {
  PyObject* self = checked(communicator_class->tp_alloc(communicator_class, 0)).release();
  object_of(self).rank = comm.rank();
  object_of(self).size = comm.size();
  new (&object_of(self).comm) Communicator(std::move(comm));
  new (&object_of(self).outputs) PendingOutputs();
  return self;
}

void destroy_communicator(PyObject* self) {
  // A job's last communicator waits for what it has sent to reach other hosts.
  without_gil([&] { object_of(self).~CommunicatorObject(); });
  free_instance(self);
  release_ended_calls();
}

void destroy_async_calls(PyObject* self) {
  PyObject* owner = owner_of(self);
  free_instance(self);
  Py_DECREF(owner);
}

// Collectives, sends and receives

using Entry = PyObject*(PyObject* self, PyObject* const* values, Py_ssize_t count,
                        PyObject* keywords, Collective collective);

[[gnu::noinline]] PyObject* run(PyObject* self, PyObject* const* values, Py_ssize_t count,
                                PyObject* keywords, Collective collective) {
  return guarded([&] {
    const CommunicatorObject& object = object_of(self);
    const ArrayCall call({collective, values, count, keywords}, object.rank, object.size);
    object.outputs.wait_before_packing(call);
    without_gil([&] {
      call.pack();
      object.comm.run(call.call());
      call.unpack();
    });
    release_ended_calls();
    return collective == Collective::recv ? PyLong_FromLong(call.source()) : Py_NewRef(Py_None);
  });
}

[[gnu::noinline]] PyObject* start(PyObject* self, PyObject* const* values, Py_ssize_t count,
                                  PyObject* keywords, Collective collective) {
  return guarded([&] {
    CommunicatorObject& object = object_of(owner_of(self));
    return start_call(object.comm, object.outputs, {collective, values, count, keywords});
  });
}

template <Entry entry, Collective collective>
PyObject* method(PyObject* self, PyObject* const* values, Py_ssize_t count, PyObject* keywords) {
  return entry(self, values, count, keywords, collective);
}

// A table of methods that has every collective, and then `others`. It is never freed.
template <Entry entry, std::size_t... index, class... Others>
PyMethodDef* method_table(std::index_sequence<index...> /*collectives*/, Others... others) {
  return new PyMethodDef[sizeof...(index) + sizeof...(others) + 1]{
      {to_string(Collective{index}).data(), as_method(method<entry, Collective{index}>),
       METH_FASTCALL | METH_KEYWORDS, signatures[index].doc}...,
      others...};
}

// Groups

// The keywords with which every new communicator is made.
struct OptionArguments {
  // `format` describes the `leading` parameters, the options and the call's name.
  template <class... Leading>
  void parse(PyObject* values, PyObject* keywords, const char* format,
             std::pair<const char*, Leading>... leading) {
    const char* names[] = {leading.first..., "name",         "timeout",
                           "algorithm",      "reproducible", nullptr};
    if (PyArg_ParseTupleAndKeywords(values, keywords, format, const_cast<char**>(names),
                                    leading.second..., &name, &timeout, &algorithm,
                                    &reproducible) == 0) {
      throw PythonError();
    }
  }

  bool any() const {
    return is_given(name) || is_given(timeout) || is_given(algorithm) || is_given(reproducible);
  }

  Options of(std::string_view call) const {
    Options options;
    if (is_given(name)) options.name = Argument{call, "name"}.to_text(name);
    if (is_given(timeout)) options.timeout.emplace(Argument{call, "timeout"}.to_seconds(timeout));
    if (is_given(algorithm)) options.algorithm = Argument{call, "algorithm"}.to_text(algorithm);
    if (is_given(reproducible)) {
      options.reproducible = Argument{call, "reproducible"}.to_index(reproducible) != 0;
    }
    return options;
  }

  PyObject* name = nullptr;
  PyObject* timeout = nullptr;
  PyObject* algorithm = nullptr;
  PyObject* reproducible = nullptr;
};

std::vector<int> ranks_of(PyObject* sequence, const Argument& argument) {
  const Ref items = argument.to_tuple(sequence);
  std::vector<int> ranks(PyTuple_GET_SIZE(items.get()));
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    ranks[i] = argument.to_int(PyTuple_GET_ITEM(items.get(), i));
  }
  return ranks;
}

PyObject* init(PyObject* /*module*/, PyObject* values, PyObject* keywords) {
  return guarded([&] {
    OptionArguments given;
    given.parse(values, keywords, "|$OOOO:init");
    const Options options = given.of("init");
    return wrap(without_gil([&] { return shoal::init(options); }));
  });
}

PyObject* subgroup(PyObject* self, PyObject* values, PyObject* keywords) {
  return guarded([&] {
    OptionArguments given;
    PyObject* members = nullptr;
    given.parse(values, keywords, "O|$OOOO:subgroup", std::pair("ranks", &members));
    const std::vector<int> ranks = ranks_of(members, {"subgroup", "ranks"});
    const Options options = given.of("subgroup");
    return wrap(without_gil([&] { return comm_of(self).subgroup(ranks, options); }));
  });
}

PyObject* split(PyObject* self, PyObject* values, PyObject* keywords) {
  return guarded([&] {
    OptionArguments given;
    PyObject* colour_value = nullptr;
    PyObject* key_value = nullptr;
    given.parse(values, keywords, "O|O$OOOO:split", std::pair("", &colour_value),
                std::pair("key", &key_value));
    const int colour =
        is_given(colour_value) ? Argument{"split", "colour"}.to_int(colour_value) : -1;
    const int key = key_value != nullptr ? Argument{"split", "key"}.to_int(key_value) : 0;
    const Options options = given.of("split");
    auto group = without_gil([&] { return comm_of(self).split(colour, key, options); });
    return group ? wrap(*std::move(group)) : Py_NewRef(Py_None);
  });
}

PyObject* shrink(PyObject* self, PyObject* values, PyObject* keywords) {
  return guarded([&] {
    OptionArguments given;
    PyObject* excluded = nullptr;
    given.parse(values, keywords, "|O$OOOO:shrink", std::pair("excluded", &excluded));
    const Argument argument{"shrink", "excluded"};
    if (!is_given(excluded)) {
      if (given.any()) argument.refuse(ErrorCode::invalid_argument, {"must come with any option"});
      return wrap(without_gil([&] { return comm_of(self).shrink(); }));
    }
    const std::vector<int> ranks = ranks_of(excluded, argument);
    const Options options = given.of("shrink");
    return wrap(without_gil([&] { return comm_of(self).shrink(ranks, options); }));
  });
}

// The other methods, and properties

template <void (Communicator::*action)() const>
PyObject* end_calls(PyObject* self, PyObject* /*none*/) {
  return guarded([&] {
    without_gil([&] { (comm_of(self).*action)(); });
    release_ended_calls();
    Py_RETURN_NONE;
  });
}

PyObject* set_timeout(PyObject* self, PyObject* value) {
  return guarded([&] {
    const std::chrono::duration<double> limit(Argument{"set_timeout", "seconds"}.to_seconds(value));
    without_gil([&] { comm_of(self).set_timeout(limit); });
    Py_RETURN_NONE;
  });
}

// The fields of each `shoal.Straggler`.
PyObject* stragglers(PyObject* self, PyObject* /*none*/) {
  return guarded([&] {
    Ref all = checked(PyList_New(0));
    for (const Straggler& each : without_gil([&] { return shoal::stragglers(comm_of(self)); })) {
      const Ref fields =
          checked(Py_BuildValue("isdds", each.rank, to_string(each.collective).data(), each.share,
                                each.lateness.count(), each.text.c_str()));
      if (PyList_Append(all.get(), fields.get()) != 0) throw PythonError();
    }
    return all.release();
  });
}

PyObject* rank(PyObject* self, void* /*none*/) { return PyLong_FromLong(object_of(self).rank); }

PyObject* size(PyObject* self, void* /*none*/) { return PyLong_FromLong(object_of(self).size); }

PyObject* name(PyObject* self, void* /*none*/) {
  const std::string& text = comm_of(self).name();
  return PyUnicode_DecodeUTF8(text.data(), text.size(), "replace");
}

PyObject* world_ranks(PyObject* self, void* /*none*/) {
  return guarded([&] {
    const std::vector<int>& ranks = comm_of(self).world_ranks();
    Ref all = checked(PyTuple_New(ranks.size()));
    for (std::size_t i = 0; i < ranks.size(); ++i) {
      PyTuple_SET_ITEM(all.get(), i, checked(PyLong_FromLong(ranks[i])).release());
    }
    return all.release();
  });
}

PyObject* async_calls(PyObject* self, void* /*none*/) {
  PyObject* calls = async_calls_class->tp_alloc(async_calls_class, 0);
  if (calls != nullptr) owner_of(calls) = Py_NewRef(self);
  return calls;
}

PyGetSetDef communicator_properties[] = {
    {"rank", rank, nullptr, "This process's rank in the group.", nullptr},
    {"size", size, nullptr, "The number of ranks in the group.", nullptr},
    {"name", name, nullptr, "The name that messages give to the group.", nullptr},
    {"world_ranks", world_ranks, nullptr, "Each member's rank in the job.", nullptr},
    {"async_", async_calls, nullptr, "The same calls, each returning a `Handle` at once.", nullptr},
    {}};

#define OPTIONS "*, name=None, timeout=None, algorithm=None, reproducible=None)\n--\n\n"
constexpr int with_keywords = METH_VARARGS | METH_KEYWORDS;

PyMethodDef functions[] = {
    {"init", as_method(init), with_keywords,
     "init(" OPTIONS
     "Joins the job that the launcher's environment describes, and returns the communicator of "
     "all its ranks.\n\nWith no launcher, that is a group of one."},
    {}};

PyMethodDef* communicator_methods() {
  return method_table<run>(
      std::make_index_sequence<collective_count>(),
      PyMethodDef{"subgroup", as_method(subgroup), with_keywords,
                  "subgroup($self, /, ranks, " OPTIONS
                  "The group of `ranks`, in that order. Only members call it, and none waits."},
      PyMethodDef{"split", as_method(split), with_keywords,
                  "split($self, colour, /, key=0, " OPTIONS
                  "A collective: ranks of one colour form a group, ordered by key and then rank."
                  "\n\nA rank whose colour is None or negative gets None."},
      PyMethodDef{
          "shrink", as_method(shrink), with_keywords,
          "shrink($self, /, excluded=None, " OPTIONS
          "Aborts this communicator, and returns one of the survivors, which all call it."
          "\n\nWith `excluded`, it keeps all other ranks, aborts nothing and takes options."},
      PyMethodDef{"finalize", end_calls<&Communicator::finalize>, METH_NOARGS,
                  "finalize($self, /)\n--\n\n"
                  "Cancels unmatched sends and receives, and waits for this rank's other calls."},
      PyMethodDef{"abort", end_calls<&Communicator::abort>, METH_NOARGS,
                  "abort($self, /)\n--\n\nFails the communicator on all ranks, without waiting."},
      PyMethodDef{"_stragglers", stragglers, METH_NOARGS,
                  "_stragglers($self, /)\n--\n\nFor `shoal.stragglers`."},
      PyMethodDef{"set_timeout", set_timeout, METH_O,
                  "set_timeout($self, seconds, /)\n--\n\n"
                  "Sets how long this rank's waits may last without progress."});
}

#undef OPTIONS

}  // namespace

bool bind_communicator(PyObject* module) {
  const PyObject* bound = guarded([&] {
    bind_runtime(module);
    bind_handle(module);
    communicator_class =
        add_class(module, "shoal.Communicator", "One rank's handle on a group. Its calls block.",
                  sizeof(CommunicatorObject), destroy_communicator, communicator_methods(),
                  communicator_properties);
    async_calls_class =
        add_class(module, "shoal._core.AsyncCalls", "A communicator's asynchronous calls.",
                  sizeof(AsyncCallsObject), destroy_async_calls,
                  method_table<start>(std::make_index_sequence<collective_count>()), nullptr);
    return PyModule_AddFunctions(module, functions) == 0 ? module : nullptr;
  });
  return bound != nullptr;
}

}  // namespace shoal::python
