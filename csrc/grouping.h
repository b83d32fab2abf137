// Rows sorted by label, which takes NumPy a dozen calls and a tenth of a small batch's time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

namespace simkernels {

struct Grouping {
  std::vector<int64_t> order, labels, counts, offsets;
};

// The places of `ids` by ascending id. Equal ids keep their order.
inline std::vector<int64_t> sorted_places(const std::vector<int64_t>& ids) {
  std::vector<int64_t> places(ids.size());
  if (ids.empty()) return places;
  int64_t lowest = ids[0], highest = ids[0];
  for (const int64_t id : ids) lowest = std::min(lowest, id), highest = std::max(highest, id);
  const uint64_t span = uint64_t(highest) - uint64_t(lowest);
  if (span > 16 * ids.size()) {  // too sparse to count
    std::iota(places.begin(), places.end(), 0);
    std::stable_sort(places.begin(), places.end(), [&](auto a, auto b) { return ids[a] < ids[b]; });
    return places;
  }
  std::vector<int64_t> starts(span + 2);
  for (const int64_t id : ids) ++starts[id - lowest + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (size_t i = 0; i < ids.size(); ++i) places[starts[ids[i] - lowest]++] = i;
  return places;
}

inline Grouping group(const std::vector<int64_t>& ids, int64_t ignored) {
  Grouping groups{sorted_places(ids), {}, {}, {}};
  for (auto* by_class : {&groups.labels, &groups.offsets}) by_class->reserve(ids.size() + 1);
  int64_t kept = 0;
  for (const int64_t place : groups.order) {
    if (ids[place] == ignored) continue;
    if (!kept || ids[place] != groups.labels.back()) {
      groups.labels.push_back(ids[place]);
      groups.offsets.push_back(kept);
    }
    groups.order[kept++] = place;
  }
  groups.order.resize(kept);
  groups.offsets.push_back(kept);
  groups.counts.resize(groups.labels.size());
  for (size_t c = 0; c < groups.counts.size(); ++c) {
    groups.counts[c] = groups.offsets[c + 1] - groups.offsets[c];
  }
  return groups;
}

}  // namespace simkernels
