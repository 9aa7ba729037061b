// make && build/example [HOST:PORT]

#include <grpcpp/grpcpp.h>

#include <cstdlib>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "layaway/v1/router.grpc.pb.h"

namespace {

namespace pb = layaway::v1;
using Router = pb::RouterService::Stub;

constexpr char kSession[] = "cpp-example";

// The context of one call, with the key if there is one.
struct Context : grpc::ClientContext {
  Context() {
    if (const char* key = std::getenv("LAYAWAY_API_KEY")) {
      AddMetadata("authorization", std::string("Bearer ") + key);
    }
  }
};

void Expect(const grpc::Status& status, grpc::StatusCode code = grpc::StatusCode::OK) {
  if (status.error_code() != code) throw std::runtime_error(status.error_message());
}

void AddTurn(pb::GenerateRequest& chat, const std::string& role, const std::string& content) {
  pb::Message* message = chat.add_messages();
  message->set_role(role);
  message->set_content(content);
}

void Stream(Router& router, pb::GenerateRequest& chat) {
  AddTurn(chat, "user", "What is the capital of France?");
  Context context;
  auto call = router.Generate(&context, chat);
  for (pb::GenerateResponse response; call->Read(&response);) {
    if (response.has_route()) std::cout << "worker: " << response.route().worker() << "\n";
    if (response.has_token()) std::cout << response.token().text() << std::flush;
    if (response.has_result()) AddTurn(chat, "assistant", response.result().text());
  }
  Expect(call->Finish());
  std::cout << "\n";
}

void Cancel(Router& router) {
  pb::GenerateRequest endless;
  endless.set_prompt("Once upon a time");
  endless.mutable_params()->set_ignore_eos(true);
  Context context;
  auto call = router.Generate(&context, endless);
  for (pb::GenerateResponse response; call->Read(&response);) {
    if (response.has_token()) context.TryCancel();
  }
  Expect(call->Finish(), grpc::StatusCode::CANCELLED);
  std::cout << "cancelled\n";
}

void HandleError(Router& router, pb::GenerateRequest request) {
  request.set_model("no-such-model");
  Context context;
  pb::GenerateOnceResponse reply;
  const grpc::Status status = router.GenerateOnce(&context, request, &reply);
  Expect(status, grpc::StatusCode::NOT_FOUND);
  std::cout << "not found: " << status.error_message() << "\n";
}

std::vector<std::string> Save(Router& router) {
  pb::SaveStateRequest request;
  request.set_session(kSession);
  Context context;
  auto download = router.SaveState(&context, request);
  std::vector<std::string> chunks;
  for (pb::StateChunk chunk; download->Read(&chunk);) chunks.push_back(chunk.data());
  Expect(download->Finish());
  return chunks;
}

void Clear(Router& router) {
  pb::ClearStateRequest request;
  request.set_session(kSession);
  Context context;
  pb::ClearStateResponse cleared;
  Expect(router.ClearState(&context, request, &cleared));
}

void Restore(Router& router, const std::vector<std::string>& chunks) {
  Context context;
  pb::RestoreStateResponse restored;
  auto upload = router.RestoreState(&context, &restored);
  pb::RestoreStateRequest part;
  part.set_session(kSession);
  for (const std::string& data : chunks) {
    part.set_data(data);
    if (!upload->Write(part)) break;  // Finish has the cause.
  }
  upload->WritesDone();
  Expect(upload->Finish());
  std::cout << "restored: " << restored.tokens() << " tokens\n";
}

void GoOn(Router& router, pb::GenerateRequest& chat) {
  AddTurn(chat, "user", "And of Italy?");
  Context context;
  pb::GenerateOnceResponse reply;
  Expect(router.GenerateOnce(&context, chat, &reply));
  std::cout << reply.result().text() << "\n"
            << "reused: " << reply.result().usage().reused_tokens() << " tokens\n";
}

}  // namespace

int main(int argc, char** argv) try {
  const auto router = pb::RouterService::NewStub(grpc::CreateChannel(
      argc > 1 ? argv[1] : "127.0.0.1:50051", grpc::InsecureChannelCredentials()));
  pb::GenerateRequest chat;
  chat.set_session(kSession);
  chat.mutable_params()->set_temperature(0);
  chat.mutable_params()->set_max_tokens(32);

  Stream(*router, chat);
  Cancel(*router);
  HandleError(*router, chat);
  const auto state = Save(*router);
  Clear(*router);
  Restore(*router, state);
  GoOn(*router, chat);
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return EXIT_FAILURE;
}
