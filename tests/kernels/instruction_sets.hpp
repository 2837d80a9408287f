#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/kernels.hpp"
#include "kernels/targets.hpp"

#include <hwy/targets.h>

namespace shoal::test {

// Gives a test the kernels of one instruction set, or skips it where the processor lacks that set.
class InstructionSetTest : public testing::TestWithParam<std::int64_t> {
 public:
  static auto all() {
    std::vector<std::int64_t> targets;
    for (std::int64_t left = HWY_TARGETS; left != 0; left &= left - 1) {
      targets.push_back(left & -left);
    }
    return testing::ValuesIn(targets);
  }

  static std::string name(const testing::TestParamInfo<std::int64_t>& info) {
    return hwy::TargetName(info.param);
  }

 protected:
  void SetUp() override {
    if ((hwy::SupportedTargets() & GetParam()) == 0) {
      GTEST_SKIP() << "this processor lacks " << hwy::TargetName(GetParam());
    }
    hwy::SetSupportedTargetsForTest(GetParam());
    kernels_ = &detail::best_kernels();
    hwy::SetSupportedTargetsForTest(0);
  }

  const detail::Kernels& kernels() const { return *kernels_; }

  detail::ReduceKernel kernel(DataType type, Reduce op) const {
    return kernels_->reduce[static_cast<int>(type)][static_cast<int>(op)];
  }

 private:
  const detail::Kernels* kernels_ = nullptr;
};

struct Operation {
  DataType type;
  Reduce op;
};

inline std::vector<Operation> valid_operations() {
  std::vector<Operation> valid;
  for (int type = 0; type < data_type_count; ++type) {
    for (int op = 0; op < reduce_count; ++op) {
      const Operation candidate{static_cast<DataType>(type), static_cast<Reduce>(op)};
      if (can_reduce(candidate.type, candidate.op)) valid.push_back(candidate);
    }
  }
  return valid;
}

}  // namespace shoal::test
