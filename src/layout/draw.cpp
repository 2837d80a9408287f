// Draws which ranks hold each block of a tensor, as text or as SVG.
#include <map>

#include "layout/pieces.hpp"
#include "layout/text.hpp"
#include "support/svg.hpp"

namespace shoal {

using namespace layouts;

namespace {

using TextTable = std::vector<std::vector<std::string>>;

// The blocks of a tensor, in rows and columns.
struct BlockGrid {
  // A heading starts each row and column. The other cells list a block's ranks.
  TextTable labels;
  std::vector<std::vector<int>> first_ranks;  // Of each block. They pick its colour.
};

// A row or column of the grid: one index range in each of the dimensions that run that way.
struct Band {
  std::string label;
  int shard = 0;  // Over the axes of all those dimensions.
};

std::vector<Band> bands_of(const TensorSpec& tensor, const std::vector<int>& dimensions,
                           Axes& axes) {
  std::vector<Band> bands(1);
  for (const int dimension : dimensions) {
    const Pieces pieces = Pieces::of(tensor, dimension);
    std::vector<Band> finer;
    for (const Band& band : bands) {
      for (int index = 0; index < pieces.count(); ++index) {
        const auto [start, stop] = pieces.piece(index);
        if (start == stop) continue;
        finer.push_back(
            {fmt::format("{}{}{}:{}", band.label, band.label.empty() ? "" : ", ", start, stop),
             band.shard * pieces.shards + index % pieces.shards});
      }
    }
    bands = std::move(finer);
    for (const int axis : tensor.layout.dimensions()[dimension].axes) axes.push_back(axis);
  }
  return bands;
}

// As "0-3,6". Holders of partial values are joined by "+".
std::string holders_text(std::vector<int> ranks, bool partial) {
  std::ranges::sort(ranks);
  std::string text;
  for (int first = 0, last = 0; first < count_of(ranks); first = ++last) {
    while (last + 1 < count_of(ranks) && ranks[last + 1] == ranks[last] + 1) ++last;
    if (last - first < 3) last = first;
    text += fmt::format("{}{}", first == 0 ? "" : partial ? "+" : ",", ranks[first]);
    if (last > first) text += fmt::format("{}{}", partial ? "+..+" : "-", ranks[last]);
  }
  return text;
}

// The last sharded dimension runs across, and the others down. A matrix keeps its orientation.
BlockGrid grid_of(const TensorSpec& tensor) {
  tensor.check();
  const Mesh& mesh = tensor.layout.mesh();
  std::vector<int> down;
  for (int dimension = 0; dimension < count_of(tensor.shape); ++dimension) {
    const bool sharded = !tensor.layout.dimensions()[dimension].axes.empty();
    if (sharded || tensor.shape.size() <= 2) down.push_back(dimension);
  }
  std::vector<int> across;
  if (!down.empty()) {
    across.push_back(down.back());
    down.pop_back();
  }
  Axes axes;
  const std::vector<Band> rows = bands_of(tensor, down, axes);
  Axes column_axes;
  const std::vector<Band> columns = bands_of(tensor, across, column_axes);
  std::map<std::pair<int, int>, std::vector<int>> holders;
  for (const int rank : mesh.ranks()) {
    const Coordinate coordinate = mesh.coordinate(rank);
    holders[{shard_at(mesh, axes, coordinate), shard_at(mesh, column_axes, coordinate)}].push_back(
        rank);
  }
  const std::string corner = (down.empty() ? "" : join(down, ",") + " \\ ") + join(across, "");
  BlockGrid grid{{{corner.empty() ? "" : "dim " + corner}}, {}};
  for (const Band& column : columns) grid.labels[0].push_back(column.label);
  for (const Band& row : rows) {
    grid.labels.push_back({row.label});
    grid.first_ranks.emplace_back();
    for (const Band& column : columns) {
      const std::vector<int>& ranks = holders[{row.shard, column.shard}];
      grid.labels.back().push_back(holders_text(ranks, !tensor.layout.partial_axes().empty()));
      grid.first_ranks.back().push_back(ranks[0]);
    }
  }
  return grid;
}

std::vector<int> column_widths(const TextTable& table) {
  std::vector<int> widths(table[0].size());
  for (const auto& row : table) {
    for (int column = 0; column < count_of(row); ++column) {
      widths[column] = std::max(widths[column], count_of(row[column]));
    }
  }
  return widths;
}

std::string caption_of(const TensorSpec& tensor) {
  return fmt::format("{} on {}", to_string(tensor), to_string(tensor.layout.mesh()));
}

}  // namespace

std::string draw_text(const TensorSpec& tensor) {
  const TextTable table = grid_of(tensor).labels;
  const std::vector<int> widths = column_widths(table);
  std::string rule(widths[0] + 1, ' ');
  for (std::size_t column = 1; column < widths.size(); ++column) {
    rule += "+" + std::string(widths[column] + 2, '-');
  }
  std::string text = caption_of(tensor) + "\n";
  for (const auto& row : table) {
    const char* bar = &row == table.data() ? " " : "|";
    text += fmt::format("{:>{}} {}", row[0], widths[0], bar);
    for (std::size_t column = 1; column < row.size(); ++column) {
      text += fmt::format(" {:^{}} {}", row[column], widths[column], bar);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += "\n" + rule + "+\n";
  }
  return text;
}

std::string draw_svg(std::span<const TensorSpec> tensors, std::span<const std::string> titles) {
  constexpr int margin = 12;
  constexpr int letter_width = 8;
  constexpr const char* colours[] = {"#a6cee3", "#fdbf6f", "#b2df8a", "#fb9a99",
                                     "#cab2d6", "#ffed8f", "#8dd3c7", "#d9d9d9"};
  Svg svg;
  double right = 0;
  double top = margin;
  for (std::size_t index = 0; index < tensors.size(); ++index, top += margin) {
    const BlockGrid grid = grid_of(tensors[index]);
    const bool has_title = index < titles.size() && !titles[index].empty();
    const std::string caption =
        (has_title ? titles[index] + ": " : "") + caption_of(tensors[index]);
    svg.text(margin, top + 14, caption);
    right = std::max<double>(right, margin + letter_width * count_of(caption));
    top += 22;
    const std::vector<int> widths = column_widths(grid.labels);
    for (int row = 0; row < count_of(grid.labels); ++row) {
      const double height = row == 0 ? 20 : 36;
      double left = margin;
      for (int column = 0; column < count_of(widths); ++column) {
        const double width = std::max(letter_width * widths[column] + 16, 64);
        if (row > 0 && column > 0) {
          const char* colour = colours[grid.first_ranks[row - 1][column - 1] % std::size(colours)];
          svg.rect(left, top, width, height, {.fill = colour, .stroke = "#444"});
        }
        svg.text(left + width / 2, top + height / 2 + 4, grid.labels[row][column],
                 {.anchor = "middle"});
        left += width;
      }
      right = std::max(right, left);
      top += height;
    }
  }
  return svg.document(right + margin, top, {.font = "monospace", .font_size = 13});
}

}  // namespace shoal
