// go generate && go mod tidy && go run . [HOST:PORT]
package main

//go:generate sh generate.sh

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "layaway/example/gen/layaway/v1"
)

const session = "go-example"

var params = &pb.Params{Temperature: proto.Float64(0), MaxTokens: proto.Int32(32)}

type example struct {
	router   pb.RouterServiceClient
	messages []*pb.Message
}

func main() {
	address := "127.0.0.1:50051"
	if len(os.Args) > 1 {
		address = os.Args[1]
	}
	// These two names work in every gRPC 1.x, including the one that Debian ships.
	conn, err := grpc.Dial(address, grpc.WithInsecure())
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()

	ctx := context.Background()
	if key := os.Getenv("LAYAWAY_API_KEY"); key != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+key)
	}
	e := &example{router: pb.NewRouterServiceClient(conn)}
	steps := []func(context.Context) error{e.stream, e.cancel, e.handleError, e.saveAndRestore, e.goOn}
	for _, step := range steps {
		if err := step(ctx); err != nil {
			log.Fatal(err)
		}
	}
}

// ask adds a question to the conversation, and returns the request for its answer.
func (e *example) ask(question string) *pb.GenerateRequest {
	e.messages = append(e.messages, &pb.Message{Role: "user", Content: question})
	return &pb.GenerateRequest{Messages: e.messages, Params: params, Session: session}
}

func (e *example) stream(ctx context.Context) error {
	call, err := e.router.Generate(ctx, e.ask("What is the capital of France?"))
	if err != nil {
		return err
	}
	for {
		response, err := call.Recv()
		if err == io.EOF {
			fmt.Println()
			return nil
		}
		if err != nil {
			return err
		}
		switch event := response.Event.(type) {
		case *pb.GenerateResponse_Route:
			fmt.Println("worker:", event.Route.Worker)
		case *pb.GenerateResponse_Token:
			fmt.Print(event.Token.Text)
		case *pb.GenerateResponse_Result:
			e.messages = append(e.messages, &pb.Message{Role: "assistant", Content: event.Result.Text})
		}
	}
}

func (e *example) cancel(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	endless := &pb.GenerateRequest{Prompt: "Once upon a time", Params: &pb.Params{IgnoreEos: proto.Bool(true)}}
	call, err := e.router.Generate(ctx, endless)
	for err == nil {
		var response *pb.GenerateResponse
		if response, err = call.Recv(); response.GetToken() != nil {
			cancel()
		}
	}
	if status.Code(err) != codes.Canceled {
		return err
	}
	fmt.Println("cancelled")
	return nil
}

func (e *example) handleError(ctx context.Context) error {
	_, err := e.router.GenerateOnce(ctx, &pb.GenerateRequest{Model: "no-such-model", Messages: e.messages})
	if status.Code(err) != codes.NotFound {
		return err
	}
	fmt.Println("not found:", status.Convert(err).Message())
	return nil
}

func (e *example) saveAndRestore(ctx context.Context) error {
	download, err := e.router.SaveState(ctx, &pb.SaveStateRequest{Session: session})
	if err != nil {
		return err
	}
	var chunks [][]byte
	for {
		chunk, err := download.Recv()
		if err == io.EOF {
			break
		}
		if err != nil {
			return err
		}
		chunks = append(chunks, chunk.Data)
	}

	target := &pb.ClearStateRequest_Session{Session: session}
	if _, err := e.router.ClearState(ctx, &pb.ClearStateRequest{Target: target}); err != nil {
		return err
	}

	upload, err := e.router.RestoreState(ctx)
	if err != nil {
		return err
	}
	for _, data := range chunks {
		if upload.Send(&pb.RestoreStateRequest{Session: session, Data: data}) != nil {
			break // CloseAndRecv has the cause.
		}
	}
	restored, err := upload.CloseAndRecv()
	if err != nil {
		return err
	}
	fmt.Printf("restored: %d tokens\n", restored.Tokens)
	return nil
}

func (e *example) goOn(ctx context.Context) error {
	reply, err := e.router.GenerateOnce(ctx, e.ask("And of Italy?"))
	if err != nil {
		return err
	}
	fmt.Printf("%s\nreused: %d tokens\n", reply.Result.Text, reply.Result.Usage.ReusedTokens)
	return nil
}
