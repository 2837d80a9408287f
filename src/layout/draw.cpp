// Pictures of which ranks hold what.
#include <map>

#include "layout/pieces.hpp"
#include "layout/text.hpp"

namespace shoal {
namespace layouts {
namespace {

using Table = std::vector<std::vector<std::string>>;

// The blocks of a tensor, in rows and columns. Each has one set of holders.
struct Grid {
  // Headings come first in each row and column. A block's `tint` is its first holder's position.
  Table labels;
  std::vector<std::vector<int>> tints;
};

// A row or column: a piece of each of some dimensions.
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
  std::sort(ranks.begin(), ranks.end());
  std::string text;
  for (int first = 0, last = 0; first < count_of(ranks); first = ++last) {
    while (last + 1 < count_of(ranks) && ranks[last + 1] == ranks[last] + 1) ++last;
    if (last - first < 3) last = first;
    text += fmt::format("{}{}", first == 0 ? "" : partial ? "+" : ",", ranks[first]);
    if (last > first) text += fmt::format("{}{}", partial ? "+..+" : "-", ranks[last]);
  }
  return text;
}

// The last sharded dimension runs across, and the others down. A matrix is drawn as it lies.
Grid grid_of(const TensorSpec& tensor) {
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
    const Coordinate place = mesh.coordinate(rank);
    holders[{shard_at(mesh, axes, place), shard_at(mesh, column_axes, place)}].push_back(rank);
  }
  const std::string corner = (down.empty() ? "" : join(down, ",") + " \\ ") + join(across, "");
  Grid grid{{{corner.empty() ? "" : "dim " + corner}}, {}};
  for (const Band& column : columns) grid.labels[0].push_back(column.label);
  for (const Band& row : rows) {
    grid.labels.push_back({row.label});
    grid.tints.emplace_back();
    for (const Band& column : columns) {
      const std::vector<int>& ranks = holders[{row.shard, column.shard}];
      grid.labels.back().push_back(holders_text(ranks, !tensor.layout.partial_axes().empty()));
      grid.tints.back().push_back(ranks[0]);
    }
  }
  return grid;
}

std::vector<int> column_widths(const Table& table) {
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

class Drawing {
 public:
  void add(const TensorSpec& tensor, const std::string& title) {
    const Grid grid = grid_of(tensor);
    const std::string caption = (title.empty() ? "" : title + ": ") + caption_of(tensor);
    text(margin, top_ + 14, "start", caption);
    width_ = std::max(width_, margin + letter * count_of(caption));
    top_ += 22;
    const std::vector<int> widths = column_widths(grid.labels);
    for (int row = 0; row < count_of(grid.labels); ++row) {
      const int height = row == 0 ? 20 : 36;
      int left = margin;
      for (int column = 0; column < count_of(widths); ++column) {
        const int width = std::max(letter * widths[column] + 16, 64);
        if (row > 0 && column > 0) block(left, width, height, grid.tints[row - 1][column - 1]);
        text(left + width / 2, top_ + height / 2 + 4, "middle", grid.labels[row][column]);
        left += width;
      }
      width_ = std::max(width_, left);
      top_ += height;
    }
    top_ += margin;
  }

  std::string svg() const {
    return fmt::format(
        R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )"
        R"(font-family="monospace" font-size="13"><rect width="100%" height="100%" fill="white"/>)"
        "\n{2}</svg>\n",
        width_ + margin, top_, body_);
  }

 private:
  static constexpr int margin = 12;
  static constexpr int letter = 8;

  void text(int x, int y, std::string_view anchor, std::string_view words) {
    body_ += fmt::format(R"(<text x="{}" y="{}" text-anchor="{}">)", x, y, anchor);
    for (const char c : words) {
      body_ += c == '<' ? "&lt;" : c == '>' ? "&gt;" : c == '&' ? "&amp;" : std::string(1, c);
    }
    body_ += "</text>\n";
  }

  void block(int left, int width, int height, int tint) {
    constexpr const char* colours[] = {"#a6cee3", "#fdbf6f", "#b2df8a", "#fb9a99",
                                       "#cab2d6", "#ffed8f", "#8dd3c7", "#d9d9d9"};
    body_ += fmt::format(R"(<rect x="{}" y="{}" width="{}" height="{}" fill="{}" stroke="#444"/>)",
                         left, top_, width, height, colours[tint % 8]);
  }

  std::string body_;
  int width_ = 0;
  int top_ = margin;
};

}  // namespace
}  // namespace layouts

std::string draw_text(const TensorSpec& tensor) {
  const layouts::Table table = layouts::grid_of(tensor).labels;
  const std::vector<int> widths = layouts::column_widths(table);
  std::string rule(widths[0] + 1, ' ');
  for (std::size_t column = 1; column < widths.size(); ++column) {
    rule += "+" + std::string(widths[column] + 2, '-');
  }
  std::string text = layouts::caption_of(tensor) + "\n";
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
  layouts::Drawing drawing;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    drawing.add(tensors[index], index < titles.size() ? titles[index] : "");
  }
  return drawing.svg();
}

}  // namespace shoal
