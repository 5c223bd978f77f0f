#pragma once

#include "backends/reference/batch.h"
#include "device/operations.h"

namespace quern::reference {

void compute(const Batch& batch, const op::Embed& embed);
void compute(const Batch& batch, const op::Norm& norm);
void compute(const Batch& batch, const op::Project& project);
void compute(const Batch& batch, const op::GateUp& gate_up);
void compute(const Batch& batch, const op::ProjectAdd& project_add);
void compute(const Batch& batch, const op::Attention& attention);
void compute(const Batch& batch, const op::DeltaNet& delta_net);
void compute(const Batch& batch, const op::Head& head);
void compute(const Batch& batch, const op::Sample& sample);
void compute(const Batch& batch, const op::JoinHidden& join);
void compute(const Batch& batch, const op::Carry& carry);
void compute(const Batch& batch, const op::Clear& clear);
void compute(const Batch& batch, const op::Pack& pack);
void compute(const Batch& batch, const op::Unpack& unpack);

}  // namespace quern::reference
