// Usage: count_cores ROOT PROCESSOR... Prints count_linux_cores(ROOT, PROCESSORS).
#include <iostream>
#include <string>
#include <vector>

#include "system/cores.h"

int main(int count, char** arguments) {
  std::vector<int> allowed;
  for (int i = 2; i < count; ++i) allowed.push_back(std::stoi(arguments[i]));
  const qmoe::CoreCounts counts = qmoe::count_linux_cores(arguments[1], allowed);
  std::cout << counts.cores << ' ' << counts.processors << ' ' << counts.numa_nodes << '\n';
}
