// Runs layer_norm, split and topk on a matrix whose columns are sharded, without gathering it.
//
//   shoal run -n 3 example_layouts
#include <cmath>
#include <cstdio>
#include <shoal/sharded.hpp>
#include <shoal/shoal.hpp>
#include <vector>

int main() {
  const shoal::Communicator world = shoal::init();
  const shoal::Mesh mesh({world.size()}, {"tp"});
  shoal::MeshCommunicator ranks(world, mesh);

  std::vector<float> whole(4 * 1000);
  for (std::size_t i = 0; i < whole.size(); ++i) whole[i] = std::sin(static_cast<float>(i));
  const shoal::DistTensor x = ranks.distribute(whole, {4, 1000}, mesh.layout("-, tp"));

  const shoal::DistTensor normalised = ranks.layer_norm(x, {1000});
  const std::vector<shoal::DistTensor> parts = ranks.split(normalised, shoal::Extents{700, 300}, 1);
  const auto [values, indices] = ranks.topk(parts[0], 3);

  if (world.rank() != 0) return 0;
  std::printf("%s\n", shoal::draw_text(parts[0].spec()).c_str());
  for (int place = 0; place < 3; ++place) {
    std::printf("row 0, column %3ld: %.6f\n",
                static_cast<long>(indices.local_as<std::int64_t>()[place]),
                values.local_as<float>()[place]);
  }
  std::printf("Received %ld bytes, for a matrix of %zu.\n",
              static_cast<long>(ranks.bytes_received()), whole.size() * sizeof(float));
}
