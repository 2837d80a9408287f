#include "transport/net/parcel.hpp"

#include <bit>

namespace shoal::detail {
namespace {

constexpr std::size_t max_spare_bytes = std::size_t{16} << 20;

std::size_t footprint(const Parcel& parcel) {
  return sizeof parcel + parcel.large.size() * sizeof(Parcel::Line);
}

}  // namespace

std::unique_ptr<Parcel> ParcelPool::take(std::size_t bytes, Signature signature) {
  const std::size_t lines =
      bytes <= Cell::inline_bytes ? 0 : std::bit_ceil(bytes) / sizeof(Parcel::Line);
  auto& spare = spare_.at(std::bit_width(lines));
  std::unique_ptr<Parcel> parcel;
  if (spare.empty()) {
    parcel = std::make_unique<Parcel>();
    parcel->large.resize(lines);
    parcel->cell.protocol = lines == 0 ? Protocol::inlined : Protocol::received;
    parcel->cell.location = reinterpret_cast<std::uintptr_t>(parcel->payload());
  } else {
    parcel = std::move(spare.back());
    spare.pop_back();
    spare_bytes_ -= footprint(*parcel);
  }
  parcel->bytes = bytes;
  parcel->cell.signature = signature;
  return parcel;
}

void ParcelPool::give_back(std::unique_ptr<Parcel> parcel) {
  if (spare_bytes_ + footprint(*parcel) > max_spare_bytes) return;
  spare_bytes_ += footprint(*parcel);
  spare_.at(std::bit_width(parcel->large.size())).push_back(std::move(parcel));
}

}  // namespace shoal::detail
